#pragma once

#include <optional>

#include "decode_service/serving/prompt_encoder.h"

namespace kvrelay {

// Drops as few of the chat's oldest turns as will leave room for an answer in `context_tokens`.
// That room is `max_output_tokens`, but at most a quarter of the context. A turn begins with a user
// message, so no call is parted from its result. System messages and the last turn always stay,
// even if the chat is then still too long.
void DropOldestTurns(const PromptEncoder& encoder, int context_tokens,
                     std::optional<int> max_output_tokens, Chat& chat);

}  // namespace kvrelay
