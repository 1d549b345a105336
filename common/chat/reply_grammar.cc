#include "common/chat/reply_grammar.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "common/base/json.h"
#include "common/base/json_string.h"
#include "common/base/status.h"
#include "common/chat/chat_format.h"
#include "common/chat/rules.h"

namespace kvrelay::chat {
namespace {

using enum CallStep::Kind;
using Mode = ToolChoice::Mode;

absl::StatusOr<Rule> ContentRule(const Constraint& content) {
  switch (content.kind) {
    case Constraint::Kind::kJsonSchema:
      KVRELAY_RETURN_IF_ERROR(Annotate(ParseJson(content.text).status(), "the JSON schema"));
      return MakeRule("json_schema", "json_schema", content.text);
    case Constraint::Kind::kRegex:
      return Matching(content.text);
    case Constraint::Kind::kGrammar:
      return MakeRule("grammar", "grammar", JsonString(content.text));
    case Constraint::Kind::kChoice: {
      if (content.choices.empty()) return InvalidArgument("the list of choices is empty");
      // In a const_string, the text of a special token would mean that token.
      std::string ebnf;
      for (const std::string& choice : content.choices) {
        ebnf += Cat(ebnf.empty() ? "root ::= " : " | ", JsonString(choice));
      }
      return MakeRule("grammar", "grammar", JsonString(ebnf));
    }
    case Constraint::Kind::kStructuralTag:
      break;
  }
  KVRELAY_ASSIGN_OR_RETURN(const OrderedJson tag, ParseOrderedJson(content.text));
  if (tag.contains("structures")) return tag.dump();  // The compiler rewrites this older form.
  if (!tag.contains("format")) return InvalidArgument("the structural tag has no 'format'");
  return tag.at("format").dump();
}

int DepthOf(const OrderedJson& json) {
  if (!json.is_structured()) return 0;
  int depth = 0;
  for (const OrderedJson& child : json) depth = std::max(depth, DepthOf(child));
  return depth + 1;
}

// Writes the rules for the calls of one request.
class CallRules {
 public:
  CallRules(const AnswerSyntax& syntax, const ChatOptions& options)
      : format_(syntax.calls), body_(BodyOf(format_)), options_(options) {}

  // Writes the rule for the arguments of each tool that may be called.
  absl::Status ReadTools() {
    const ToolChoice& choice = options_.tool_choice;
    for (const Tool& tool : options_.tools) {
      if (choice.mode == Mode::kNamed && tool.name != choice.name) continue;
      const bool is_held = tool.is_strict || choice.mode != Mode::kAuto;
      const absl::StatusOr<Rule> arguments = is_held ? ExactArguments(tool) : AnyArguments();
      if (!arguments.ok() && tool.is_strict) {
        return InvalidArgument("tools: the tool '", tool.name,
                               "' cannot be strict: ", arguments.status().message());
      }
      tools_.push_back({tool.name, arguments.value_or(AnyArguments())});
    }
    return absl::OkStatus();
  }

  // The first pattern, from the step `first` on.
  Rule Pattern(size_t first) const {
    const std::vector<CallStep>& steps = format_.patterns.front().steps;
    std::vector<Rule> rules;
    for (size_t i = first; i < steps.size(); ++i) {
      if (steps[i].kind != kName) {
        rules.push_back(StepRule(steps[i], nullptr));
        continue;
      }
      // The steps from the name to the arguments depend on the tool.
      size_t last = i;
      while (&steps[last] != &body_) ++last;
      std::vector<Rule> options;
      for (const Callable& tool : tools_) {
        std::vector<Rule> parts;
        for (size_t j = i; j <= last; ++j) parts.push_back(StepRule(steps[j], &tool));
        options.push_back(InOrder(parts));
      }
      rules.push_back(OneOf(options));
      i = last;
    }
    return InOrder(rules);
  }

  Rule Calls() const {
    const bool repeats = AllowsSeveral() && body_.kind != kJsonCallList;
    return repeats ? OneOrMore(Pattern(0), format_.separator) : Pattern(0);
  }

  // As in OpenAI's API, naming a tool asks for exactly one call.
  bool AllowsSeveral() const {
    const ToolChoice& choice = options_.tool_choice;
    return choice.allows_parallel_calls && choice.mode != Mode::kNamed && !format_.has_one_call;
  }

 private:
  struct Callable {
    std::string name;
    Rule arguments;
  };

  std::string StyleMember() const {
    if (body_.kind == kXmlArguments) return R"(,"style":"qwen_xml")";
    return body_.kind == kBareArguments ? R"(,"style":"gemma4")" : "";
  }

  Rule AnyArguments() const {
    if (body_.kind != kXmlArguments) {
      return MakeRule("json_schema", "json_schema", kAnyJsonObject, StyleMember());
    }
    return MakeRule(
        "star", "content",
        InOrder({Exactly("<parameter="), Matching("[^<>\\n]+"), Exactly(">\n"),
                 AnyTextWithout({JsonString("</parameter>")}), Exactly("\n</parameter>\n")}));
  }

  absl::StatusOr<Rule> ExactArguments(const Tool& tool) const {
    constexpr std::string_view kNoParameters = R"({"properties":{},"additionalProperties":false})";
    KVRELAY_ASSIGN_OR_RETURN(
        OrderedJson schema,
        ParseOrderedJson(tool.parameters_json.empty() ? kNoParameters : tool.parameters_json));
    // Arguments are always an object, whatever else the schema would allow.
    schema.erase("nullable");
    if (!schema.contains("type")) schema["type"] = "object";
    if (schema.at("type") != "object") {
      return InvalidArgument("its parameters must have the type object");
    }
    // The tag around the schema counts towards the parser's limit on nesting too.
    constexpr int kMaxDepth = 40;
    if (DepthOf(schema) > kMaxDepth) {
      return InvalidArgument("its parameters nest more than ", kMaxDepth, " levels deep");
    }
    // Only the grammar compiler can tell whether a schema can be enforced.
    return MakeRule(
        "json_schema", "json_schema", schema.dump(),
        Cat(StyleMember(), ",\"label\":", JsonString(Cat(kToolSchemaLabel, " '", tool.name, "'")),
            ",\"fallback\":", tool.is_strict ? "null" : AnyArguments()));
  }

  Rule JsonCall() const {
    std::vector<Rule> options;
    for (const Callable& tool : tools_) {
      options.push_back(
          InOrder({Exactly(Cat(R"({"name": ")", tool.name, R"(", ")", body_.text, "\": ")),
                   tool.arguments, Exactly("}")}));
    }
    return OneOf(options);
  }

  // `tool` is null for a step that is the same for every tool.
  Rule StepRule(const CallStep& step, const Callable* tool) const {
    switch (step.kind) {
      case kSpace:
        return Maybe(Exactly("\n"));
      case kName:
        return Exactly(tool->name);
      case kCallId:
        return Matching("[A-Za-z0-9]{9}");
      case kJsonCall:
        return JsonCall();
      case kJsonCallList:
        return InOrder({Exactly("["), AllowsSeveral() ? OneOrMore(JsonCall(), ", ") : JsonCall(),
                        Exactly("]")});
      case kJsonArguments:
      case kXmlArguments:
      case kBareArguments:
        return tool->arguments;
      default:
        return Exactly(step.text);
    }
  }

  const CallFormat& format_;
  const CallStep& body_;
  const ChatOptions& options_;
  std::vector<Callable> tools_;
};

// Puts the header of the content's channel before `rule`, if the format has one.
Rule AsContent(const AnswerSyntax& syntax, const Rule& rule) {
  const std::vector<std::string>& headers = syntax.reasoning.content_headers;
  if (headers.empty() || syntax.start == AnswerStart::kInContent) return rule;
  return InOrder({Exactly(headers.front()), rule});
}

// Free text, in which whatever the parser would take for a call must be a valid one.
Rule TextOrCalls(const AnswerSyntax& syntax, const CallRules& calls) {
  const CallPattern& pattern = syntax.calls.patterns.front();
  std::vector<std::string> excluded;
  if (!syntax.reasoning.open.empty()) excluded.push_back(Quoted(syntax.reasoning.open));
  if (!syntax.calls.has_one_call) {
    const Rule after_marker = calls.Pattern(1);
    std::vector<std::string> rules;
    for (const CallPattern& each : syntax.calls.patterns) {
      rules.push_back(ListOf({Quoted(each.steps.front().text), after_marker}));
    }
    return MakeRule("dispatch", "rules", ListOf(rules),
                    Cat(",\"loop\":", calls.AllowsSeveral() ? "true" : "false",
                        ",\"excludes\":", ListOf(excluded)));
  }
  for (const CallPattern& other : syntax.calls.patterns) {
    if (other.steps.front().kind == kLiteral) excluded.push_back(Quoted(other.steps.front().text));
  }
  Rule text = AnyTextWithout(excluded);
  if (pattern.only_leads) text = InOrder({Matching(R"([^{ \t\n\r\f\v])"), text});
  return OneOf({calls.Calls(), AsContent(syntax, text)});
}

absl::StatusOr<Rule> AnswerRule(const AnswerSyntax& syntax, const ChatOptions& options,
                                const std::optional<Constraint>& content) {
  Rule content_rule;
  if (content) {
    KVRELAY_ASSIGN_OR_RETURN(content_rule, ContentRule(*content));
    content_rule = AsContent(syntax, content_rule);
  }
  if (syntax.calls.patterns.empty()) return content_rule;
  CallRules calls(syntax, options);
  KVRELAY_RETURN_IF_ERROR(calls.ReadTools());
  if (syntax.is_call_enforced) return calls.Calls();
  return content ? OneOf({calls.Calls(), content_rule}) : TextOrCalls(syntax, calls);
}

}  // namespace

bool NeedsCallGrammar(const ChatOptions& options) {
  const ToolChoice& choice = options.tool_choice;
  if (!options.may_call()) return false;
  return choice.mode != Mode::kAuto || !choice.allows_parallel_calls ||
         std::ranges::any_of(options.tools, &Tool::is_strict);
}

absl::StatusOr<Constraint> MakeReplyGrammar(const AnswerSyntax& syntax, const ChatOptions& options,
                                            const std::optional<Constraint>& content) {
  KVRELAY_ASSIGN_OR_RETURN(Rule rule, AnswerRule(syntax, options, content));
  const ReasoningFormat& reasoning = syntax.reasoning;
  const Rule gap =
      reasoning.next_message.empty() ? Matching(R"(\n{0,2})") : Exactly(reasoning.next_message);
  if (syntax.start == AnswerStart::kInReasoning) {
    rule = InOrder({AnyTextBetween("", reasoning.close), gap, rule});
  } else if (syntax.start == AnswerStart::kBeginning && !reasoning.open.empty()) {
    rule = InOrder({Maybe(InOrder({AnyTextBetween(reasoning.open, reasoning.close), gap})), rule});
  }
  return Constraint{Constraint::Kind::kStructuralTag, MakeRule("structural_tag", "format", rule)};
}

}  // namespace kvrelay::chat
