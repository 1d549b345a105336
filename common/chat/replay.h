// Puts into a prompt the tools, calls and results that a template would leave out.
#pragma once

#include <absl/status/statusor.h>

#include <span>

#include "common/chat/formats.h"
#include "common/text/template/chat_template.h"

namespace kvrelay::chat {

// What a template does by itself. Whatever it does not is done for it, in the text of messages.
struct TemplateAbilities {
  bool has_system_role = false;
  bool shows_tools = false;
  bool shows_calls = false;
  bool calls_need_null_content = false;  // Whether it leaves out calls that have any content.
  bool shows_parallel_calls = false;
  bool shows_results = false;
  bool takes_any_id = true;
};

// `format` is not marked. Calls are written in it if it is a JSON format, and else in the generic
// one.
absl::StatusOr<SourcedText> RenderWithHelp(const ChatTemplate& chat_template,
                                           const TemplateAbilities& abilities,
                                           const CallFormat& format,
                                           std::span<const ChatMessage> messages,
                                           ChatOptions options);

}  // namespace kvrelay::chat
