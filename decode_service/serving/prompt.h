// What a caller can give as a prompt, whichever protocol carried it.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "common/base/token.h"
#include "common/text/template/chat_template.h"

namespace kvrelay {

// Messages for the model's chat template.
struct Chat {
  std::vector<ChatMessage> messages;
  ChatOptions options;
};

// Vectors that stand in for tokens.
struct EmbeddingRows {
  std::vector<float> values;  // [num_rows, hidden_size]
  int hidden_size = 0;
};

// In both variants, std::monostate means that the caller has set nothing.
using PromptPart = std::variant<std::monostate, std::string, std::vector<Token>, EmbeddingRows>;
using Prompt =
    std::variant<std::monostate, std::string, std::vector<Token>, Chat, std::vector<PromptPart>>;

}  // namespace kvrelay
