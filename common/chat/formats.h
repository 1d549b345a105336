// The table of the ways in which models write tool calls and reasoning. The parser, the grammar and
// the replay of earlier calls all work from it.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace kvrelay::chat {

// One part of a call. The parser skips white space before each.
struct CallStep {
  // The kinds from kJsonCall on hold the arguments. A pattern has one of those.
  enum class Kind {
    kLiteral,
    kSpace,          // An optional line break.
    kName,           // The tool's name.
    kCallId,         // An id that the model makes up, and the parser ignores.
    kHeader,         // Anything up to the next literal. A grammar writes `text`.
    kJsonCall,       // {"name": ..., `text`: {...}}. The parser also takes a list of them.
    kJsonCallList,   // A list of those. The parser also takes one alone.
    kJsonArguments,  // A JSON object.
    kXmlArguments,   // <parameter=key>value</parameter>, repeated up to the next literal.
    kBareArguments,  // Like JSON, but with bare keys, and with `text` around unescaped strings.
  };

  Kind kind = Kind::kLiteral;
  std::string text;
};

struct CallPattern {
  std::vector<CallStep> steps;  // The first is a literal, or else kJsonCall.
  // Whether it counts only where no content precedes it, because it could be ordinary text.
  bool only_leads = false;
};

struct CallFormat {
  std::string name;
  // The parser takes any. Everything else writes the first. Unless `has_one_call` is set, they may
  // differ only in their first literal.
  std::vector<CallPattern> patterns;
  std::string separator;      // Between two calls.
  bool has_one_call = false;  // Whether an answer ends with its first call.
};

// All of its members are empty for a model that does not reason.
struct ReasoningFormat {
  std::string open;
  std::string close;
  // Only for a format in which every part of an answer is a message on some channel.
  std::string next_message;
  std::vector<std::string> content_headers;  // A grammar writes the first.
};

// In the order in which detection tries them.
std::span<const CallFormat> KnownCallFormats();
std::span<const ReasoningFormat> KnownReasoningFormats();

// For models that have no format of their own.
const CallFormat& GenericCallFormat();

// Returns the step of the first pattern that holds the arguments.
const CallStep& BodyOf(const CallFormat& format);

}  // namespace kvrelay::chat
