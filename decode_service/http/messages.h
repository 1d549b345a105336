#pragma once

#include <vector>

#include "common/text/template/chat_template.h"
#include "decode_service/http/fields.h"

namespace kvrelay::openai {

struct Conversation {
  std::vector<ChatMessage> messages;
  ChatOptions options;
};

// Reads `messages` and the fields that shape their template. Content and the arguments of tool
// calls stay as they were sent: the template decides which form they take.
Conversation ReadConversation(Fields& fields);

}  // namespace kvrelay::openai
