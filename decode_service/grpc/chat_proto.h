// Conversions between the chats of inference.proto and those of the serving layer.
#pragma once

#include <absl/status/statusor.h>

#include "decode_service/serving/prompt.h"
#include "kvrelay/v1/inference.pb.h"

namespace kvrelay {

// `asks_for_answer` is the default of `add_generation_prompt`.
absl::StatusOr<Chat> FromProto(const v1::Chat& proto, bool asks_for_answer);

v1::ChatMessage ToProto(const ChatMessage& message);

}  // namespace kvrelay
