#pragma once

#include "decode_service/http/protocol.h"
#include "decode_service/serving/inference.h"

namespace kvrelay::http::sessions {

// Answers a GenerateRequest with a GenerateResponse, or with an event for each token that holds a
// GenerateStreamResponse. It blocks until the turn has ended.
absl::Status TakeTurn(const Inference& inference, const ApiRequest& request, Fields& body);

}  // namespace kvrelay::http::sessions
