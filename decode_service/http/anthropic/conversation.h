#pragma once

#include "decode_service/http/fields.h"
#include "decode_service/serving/prompt.h"

namespace kvrelay::http::anthropic {

// Reads `system` and `messages`, and leaves their faults in `body`. Of the chat's options, it sets
// only continue_final_message.
Chat ReadConversation(Fields& body);

// Takes a string that must be present. Returns an empty one after a fault.
std::string RequiredText(Fields& fields, const char* name);

}  // namespace kvrelay::http::anthropic
