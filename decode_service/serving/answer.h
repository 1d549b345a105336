// Puts the steps of one choice together again.
#pragma once

#include <vector>

#include "common/text/template/chat.h"
#include "decode_service/serving/generate_request.h"

namespace kvrelay {

// Adds the content, the reasoning and the pieces of calls that `step` brings to `answer`.
inline void AddToAnswer(const ChoiceStep& step, ChatMessage& answer) {
  answer.content += step.text;
  if (!step.reasoning.empty()) {
    if (!answer.reasoning) answer.reasoning.emplace();
    *answer.reasoning += step.reasoning;
  }
  for (const ToolCallDelta& piece : step.tool_calls) {
    if (piece.index == std::ssize(answer.tool_calls)) {
      answer.tool_calls.push_back({piece.id, piece.name});
    }
    answer.tool_calls.at(piece.index).arguments += piece.arguments;
  }
}

}  // namespace kvrelay
