// The replies of the two completion routes.
#pragma once

#include <memory>

#include "decode_service/http/openai/reply_format.h"
#include "decode_service/http/writers.h"

namespace kvrelay::http::openai {

std::unique_ptr<BodyWriter> MakeAnswerWriter(std::shared_ptr<const Completion> completion);
// Writes an event for each token.
std::unique_ptr<EventWriter> MakeChunkWriter(std::shared_ptr<const Completion> completion);

}  // namespace kvrelay::http::openai
