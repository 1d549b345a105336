#include "common/chat/formats.h"

#include "common/base/constraint.h"

#include <algorithm>
#include <utility>

namespace kvrelay::chat {
namespace {

using enum CallStep::Kind;

CallStep Literal(std::string text) { return {kLiteral, std::move(text)}; }

CallPattern Steps(std::vector<CallStep> steps) { return {std::move(steps)}; }
CallPattern LeadingSteps(std::vector<CallStep> steps) { return {std::move(steps), true}; }

std::vector<CallStep> HarmonyCall(std::string open) {
  return {Literal(std::move(open)),
          {kName},
          {kHeader, " <|constrain|>json"},
          Literal("<|message|>"),
          {kJsonArguments}};
}

std::vector<CallFormat> MakeCallFormats() {
  const CallStep line = Literal("\n");
  const CallStep name = {kName};
  const CallStep list = {kJsonCallList, "arguments"};
  const CallStep llama_call = {kJsonCall, "parameters"};
  const CallStep mistral = Literal("[TOOL_CALLS]");
  return {
      {"hermes",
       {Steps({Literal("<tool_call>"),
               line,
               {kJsonCall, "arguments"},
               line,
               Literal("</tool_call>")})},
       "\n"},
      {"qwen_xml",
       {Steps({Literal("<tool_call>"),
               line,
               Literal("<function="),
               name,
               Literal(">"),
               line,
               {kXmlArguments},
               Literal("</function>"),
               line,
               Literal("</tool_call>")})},
       "\n"},
      {"mistral", {Steps({mistral, list})}},
      {"mistral_args", {Steps({mistral, name, Literal("[ARGS]"), {kJsonArguments}})}},
      {"mistral_call_id",
       {
           Steps({mistral,
                  name,
                  Literal("[CALL_ID]"),
                  {kCallId},
                  Literal("[ARGS]"),
                  {kJsonArguments}}),
       }},
      // Granite 3.1 writes the second, in ordinary tokens, although its prompt asks for the first.
      {"granite", {Steps({Literal("<|tool_call|>"), list}), Steps({Literal("<tool_call>"), list})}},
      {"gemma4",
       {Steps({Literal("<|tool_call>"),
               Literal("call:"),
               name,
               {kBareArguments, kBareQuote},
               Literal("<tool_call|>")})}},
      {.name = "harmony",
       .patterns = {Steps(HarmonyCall("<|channel|>commentary to=functions.")),
                    Steps(HarmonyCall("<|channel|>analysis to=functions.")),
                    LeadingSteps(HarmonyCall("to=functions."))},
       .has_one_call = true},
      {.name = "llama_json",
       .patterns = {LeadingSteps({llama_call}), Steps({Literal("<|python_tag|>"), llama_call})},
       .has_one_call = true},
  };
}

}  // namespace

std::span<const CallFormat> KnownCallFormats() {
  static const auto& formats = *new std::vector<CallFormat>(MakeCallFormats());
  return formats;
}

std::span<const ReasoningFormat> KnownReasoningFormats() {
  static const auto& formats = *new std::vector<ReasoningFormat>{
      {"<|channel|>analysis<|message|>",
       "<|end|>",
       "<|start|>assistant",
       {"<|channel|>final<|message|>", "<|channel|>commentary<|message|>",
        "<|channel|>final <|constrain|>json<|message|>"}},
      {"<|channel>thought", "<channel|>"},
      {"[THINK]", "[/THINK]"},
      {"<think>", "</think>"},
  };
  return formats;
}

const CallFormat& GenericCallFormat() {
  static const auto& format = *new CallFormat{
      "generic",
      {Steps({Literal("<tool_call>"), {kJsonCallList, "arguments"}, Literal("</tool_call>")})}};
  return format;
}

const CallStep& BodyOf(const CallFormat& format) {
  return *std::ranges::find_if(format.patterns.front().steps,
                               [](const CallStep& step) { return step.kind >= kJsonCall; });
}

}  // namespace kvrelay::chat
