// Parsing a session's answer that no single request has seen whole.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "decode_service/serving/prompt_encoder.h"

namespace kvrelay {

struct AnswerTokens {
  std::span<const Token> prompt;
  std::span<const Token> answer;
  bool skip_special_tokens = true;
  size_t num_stop_bytes = 0;  // Text at the end that stopped the answer, and is no part of it.
};

// Splits the answer into reasoning, content and calls of `tools`, or of the tools that `earlier`
// calls. `earlier` and `latest` are what callers have been told of its start and of its end, and
// their calls keep their ids. Returns nullopt if answers of this model are nothing but content.
std::optional<ChatMessage> ReadAnswer(const PromptEncoder& encoder, const AnswerTokens& tokens,
                                      std::vector<Tool> tools, const ChatMessage& earlier,
                                      const ChatMessage& latest);

}  // namespace kvrelay
