#pragma once

#include "common/text/template/chat_template.h"
#include "decode_service/openai/fields.h"

namespace kvrelay::openai {

struct Conversation {
  std::vector<ChatMessage> messages;
  ChatOptions options;
};

// Reads `messages` and the fields that shape their template, in the forms that templates expect:
// content as one string, and a tool call's arguments as an object.
Conversation ReadConversation(Fields& fields);

}  // namespace kvrelay::openai
