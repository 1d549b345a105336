#pragma once

#include <memory>

#include "common/engine/generator.h"
#include "common/server/call_gate.h"
#include "common/server/http_server.h"
#include "decode_service/http/requests.h"

namespace kvrelay::openai {

// Starts the generations of a valid completion, and answers as they go. They end if the client
// leaves.
void StartCall(std::shared_ptr<HttpExchange> exchange, Caller caller, Completion completion,
               const Generator& generator, std::shared_ptr<const PromptEncoder> encoder,
               const std::string& model);

}  // namespace kvrelay::openai
