#pragma once

#include <memory>

#include "common/server/call_gate.h"
#include "common/server/http_server.h"
#include "decode_service/http/reply_format.h"
#include "decode_service/serving/serving.h"

namespace kvrelay::openai {

// Starts the generations of a valid completion, and answers as they go. They end if the client
// leaves.
void StartCall(std::shared_ptr<HttpExchange> exchange, Caller caller, Completion completion,
               const Serving& serving);

}  // namespace kvrelay::openai
