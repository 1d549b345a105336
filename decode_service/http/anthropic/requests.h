#pragma once

#include "decode_service/http/fields.h"
#include "decode_service/serving/generate_request.h"

namespace kvrelay::http::anthropic {

struct MessagesRequest {
  Chat chat;
  GenerateParams params;
  bool omits_thinking = false;  // Whether the reply's thinking blocks have only signatures.
};

// Reads the body of either route, and leaves its faults in `body`.
MessagesRequest ReadMessagesRequest(Fields& body);

}  // namespace kvrelay::http::anthropic
