// OpenAI's Responses API. docs/responses.md describes it.
#pragma once

#include "decode_service/http/protocol.h"

namespace kvrelay::http::responses {

Protocol Describe();

}  // namespace kvrelay::http::responses
