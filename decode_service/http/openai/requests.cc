#include "decode_service/http/openai/requests.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "decode_service/http/openai/constraints.h"
#include "decode_service/http/openai/messages.h"
#include "decode_service/http/openai/tools.h"
#include "decode_service/http/sampling_fields.h"

namespace kvrelay::http::openai {
namespace {

constexpr int kDefaultCompletionTokens = 16;

// A field of OpenAI's, vLLM's, SGLang's or llama.cpp's API that asks for what we cannot do.
// These ask for nothing when they are off.
constexpr Fields::Refusal kUnsupported[] = {
    {"functions", R"(send each in tools, as {"type": "function", "function": {...}})"},
    {"audio", "only text is generated"},
    {"web_search_options", "the worker searches nothing"},
    {"moderation", "the worker has no moderation model"},
    {"suffix", "text can only be continued"},
    {"max_new_tokens", "use max_tokens"},
    {"stop_regex", "use stop"},
    {"no_stop_trim", "a stop string is always cut from the text"},
    {"lora_path", "no adapters are loaded"},
    {"allowed_token_ids", "use logit_bias"},
    {"bad_words", "use logit_bias"},
    {"logits_processors", "use logit_bias"},
    {"use_beam_search", "choices are sampled"},
    {"truncate_prompt_tokens", "shorten the prompt before you send it"},
    {"prompt_embeds", "send embeddings over gRPC"},
    {"prompt_logprobs", "use echo and logprobs on /v1/completions"},
    {"include_stop_str_in_output", "a stop string is always cut from the text"},
    {"return_token_ids", "the gRPC API returns token ids"},
    {"return_tokens_as_token_ids", "the gRPC API returns token ids"},
    {"chat_template", "the model's own template is used"}};

void ReadSampling(Fields& fields, GenerateParams& params) {
  ReadSamplingWithPenalties(fields, params);
  const OrderedJson* biases = fields.Take("logit_bias");
  if (!biases) return;
  for (const auto& [key, bias] : biases->items()) {
    Token token = 0;
    if (!biases->is_object() || !absl::SimpleAtoi(key, &token) || !bias.is_number()) {
      return fields.Fail("logit_bias", "must map token ids to numbers");
    }
    params.logit_bias.emplace_back(token, bias.get<float>());
  }
}

void ReadStops(Fields& fields, GenerateParams& params) {
  params.min_tokens = fields.Integer("min_tokens");
  params.max_tokens = fields.Integer("max_tokens");
  if (const std::optional<int> limit = fields.Integer("max_completion_tokens")) {
    if (*limit < 1) fields.Fail("max_completion_tokens", "must be at least 1");
    params.max_tokens = limit;
  }
  params.ignore_eos = fields.Bool("ignore_eos").value_or(false);
  params.stop_tokens = fields.Tokens("stop_token_ids");
  const OrderedJson* stop = fields.Take("stop");
  if (!stop) return;
  std::vector<std::string> strings;
  // A single value iterates over itself.
  for (const OrderedJson& text : *stop) {
    if (stop->is_object() || !text.is_string())
      return fields.Fail("stop", "must be a string or a list of strings");
    if (!IsOff(text)) strings.push_back(text.get<std::string>());
  }
  params.stop_strings.emplace(std::move(strings));
}

// Reads the fields that both kinds of completion have.
CompletionRequest ReadShared(Fields& fields) {
  CompletionRequest request;
  GenerateParams& params = request.batch.params;
  RefuseUnsupported(fields);
  ReadSampling(fields, params);
  ReadStops(fields, params);
  AskedConstraint asked = ReadConstraint(fields);
  params.constraint = std::move(asked.constraint);
  request.grammar_field = std::move(asked.field);
  params.priority = fields.Integer("priority").value_or(0);
  params.skip_special_tokens = fields.Bool("skip_special_tokens").value_or(true);
  params.num_choices = fields.Integer("n").value_or(1);
  ReplyFormat& format = request.format;
  format.streams = fields.Bool("stream").value_or(false);
  if (const OrderedJson* object = fields.Take("stream_options")) {
    Fields options(*object, "stream_options.", &fields);
    format.streams_usage = options.Bool("include_usage").value_or(false);
    format.streams_usage_always =
        options.Bool("continuous_usage_stats").value_or(false) && format.streams_usage;
    options.Ignore({"include_obfuscation"});
    fields.Update(options.Finish());
  }
  if (fields.Integer("best_of") > params.num_choices) {
    fields.Fail("best_of", "is not supported above n: every choice is returned");
  }
  // None of these changes the answer.
  fields.Ignore({"user", "metadata", "safety_identifier", "service_tier", "store", "prediction",
                 "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"});
  return request;
}

Prompt ReadPrompt(const OrderedJson& prompt, Fields& fields) {
  if (prompt.is_string()) return prompt.get<std::string>();
  if (std::optional<std::vector<Token>> tokens = AsTokens(prompt)) return *std::move(tokens);
  fields.Fail("prompt", "must be a string or a list of token ids, or a list of either");
  return {};
}

std::vector<Prompt> ReadPrompts(Fields& fields) {
  std::vector<Prompt> prompts;
  const OrderedJson* given = fields.Take("prompt");
  if (!given) {
    fields.Fail("prompt", "is missing");
  } else if (!given->is_array() || given->empty() || given->front().is_number()) {
    prompts.push_back(ReadPrompt(*given, fields));
  } else {
    // One more than a batch may have is enough to have it refused.
    const size_t count = std::min<size_t>(given->size(), kMaxChoicesInBatch + 1);
    for (size_t i = 0; i < count; ++i) prompts.push_back(ReadPrompt((*given)[i], fields));
  }
  return prompts;
}

}  // namespace

void RefuseUnsupported(Fields& fields) {
  fields.Refuse(kUnsupported);
  if (const OrderedJson* call = fields.TakeUnlessOff("function_call");
      call && *call != "none" && *call != "auto") {
    fields.Fail("function_call", "is not supported: use tools and tool_choice");
  }
  if (const OrderedJson* kinds = fields.TakeUnlessOff("modalities"); kinds && !kinds->empty()) {
    fields.Only("modalities", OrderedJson::array({"text"}), "only text is generated");
  }
  fields.Only("n_predict", -1, "use max_tokens");
  fields.Only("thinking_token_budget", -1, "use reasoning_effort or max_tokens");
  fields.Only("dry_multiplier", 0, "use repetition_penalty");
  fields.Only("verbosity", "medium", "ask for the length that you want in the prompt");
  fields.Only("typical_p", 1, "use top_p or min_p");
  fields.Only("mirostat", 0, "use top_p or min_p");
  fields.Only("repeat_penalty", 1, "use repetition_penalty");
}

CompletionRequest ReadCompletion(Fields& fields) {
  CompletionRequest request = ReadShared(fields);
  BatchRequest& batch = request.batch;
  batch.default_max_tokens = kDefaultCompletionTokens;
  batch.echoes = fields.Bool("echo").value_or(false);
  batch.add_special_tokens = fields.Bool("add_special_tokens").value_or(true);
  if (const OrderedJson* logprobs = fields.Take("logprobs"); logprobs && *logprobs != false) {
    batch.params.num_logprobs = fields.Integer("logprobs");
  }
  fields.Only("top_logprobs", 0, "on this route, logprobs gives that number");
  fields.Only("continue_final_message", false, "this route always continues its prompt");
  RefuseTools(fields);
  batch.prompts = ReadPrompts(fields);
  return request;
}

CompletionRequest ReadChatCompletion(Fields& fields) {
  CompletionRequest request = ReadShared(fields);
  request.format.is_chat = true;
  const int num_top = fields.Integer("top_logprobs").value_or(0);
  if (fields.Bool("logprobs").value_or(false)) {
    request.batch.params.num_logprobs = num_top;
  } else if (num_top != 0) {
    fields.Fail("top_logprobs", "needs \"logprobs\": true");
  }
  if (num_top < 0 || num_top > kMaxLogprobs) {
    fields.Fail("top_logprobs", Cat("must be from 0 to ", kMaxLogprobs));
  }
  fields.Only("echo", false, "only /v1/completions repeats its prompt");
  request.format.includes_reasoning = fields.Bool("include_reasoning").value_or(true);
  Chat chat = ReadChat(fields);
  const ToolChoice::Mode mode = chat.options.tool_choice.mode;
  request.format.may_call = chat.options.may_call();
  // An answer that must be calls has no content, so its grammar is made of the tools alone.
  const bool must_call = request.format.may_call && mode != ToolChoice::Mode::kAuto;
  if (must_call || request.grammar_field.empty()) request.grammar_field = "tools";
  request.batch.prompts.emplace_back(std::move(chat));
  return request;
}

}  // namespace kvrelay::http::openai
