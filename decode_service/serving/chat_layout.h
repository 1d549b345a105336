// Encoding a session's chat so that it is known which tokens hold which message.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <vector>

#include "common/format/positions.h"
#include "decode_service/serving/prompt_encoder.h"

namespace kvrelay {

struct ChatLayout {
  std::vector<Token> tokens;
  // For each message that was encoded, the tokens that hold its content, reasoning and calls. The
  // range is empty if the template leaves the content out, and absent if the template cannot be
  // followed.
  std::vector<std::optional<SlotRange>> contents;
};

// Encodes the chat from the end of the content or calls of its first `num_old` messages on, or all
// of it if there are none.
absl::StatusOr<ChatLayout> LayOutChat(const PromptEncoder& encoder, const Chat& chat, int num_old,
                                      PromptLength length);

}  // namespace kvrelay
