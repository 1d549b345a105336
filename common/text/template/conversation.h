// A request's messages and variables as the values that a template sees.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/text/template/chat_template.h"
#include "common/text/template/runtime.h"

namespace kvrelay::jinja {

// What a template can take as the content of one role's messages.
enum class ContentSupport { kText, kTextOrParts, kParts };

// Roles that are not in the map take kText.
using ContentSupportByRole = std::map<std::string, ContentSupport>;

// One way to show messages to a template. Templates disagree on what they expect.
struct MessageForm {
  enum class Content {
    kAsSent,       // As far as the role's ContentSupport allows.
    kWithoutNone,  // The same, but with "" in place of None.
    kText,         // Always one string.
  };
  enum class Arguments {
    kParsed,  // The value of a tool call's JSON, or its text if that is not valid.
    kText,    // Always text.
    kObject,  // Always an object, which may hold the text as "arguments".
  };

  Content content = Content::kAsSent;
  Arguments arguments = Arguments::kParsed;
};

// Returns the forms that would show `messages` differently, from the most faithful to the least.
std::vector<MessageForm> FormsFor(std::span<const ChatMessage> messages);

// Builds the template's `messages` variable, which `runtime` owns. ChatTemplate::Render() explains
// `contents`.
absl::StatusOr<Sequence> ToValue(Runtime& runtime, std::span<const ChatMessage> messages,
                                 const ContentSupportByRole& support, const MessageForm& form,
                                 std::span<const SourcedText> contents = {});

// Sets the variable `tools`, in OpenAI's shape, unless there are none.
absl::Status AddTools(Runtime& runtime, std::span<const Tool> tools, Dict& variables);

// Checks the members of a JSON object and sets them in `variables`. An empty text has none.
absl::Status AddVariables(Runtime& runtime, std::string_view json, Dict& variables);

}  // namespace kvrelay::jinja
