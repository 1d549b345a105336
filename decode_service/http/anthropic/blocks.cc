#include "decode_service/http/anthropic/blocks.h"

#include <utility>

namespace kvrelay::http::anthropic {

std::vector<ContentBlock> BlockCutter::Cut(const ChoiceStep& step) {
  using enum ContentBlock::Kind;
  std::vector<ContentBlock> pieces;
  const auto add_text = [&](ContentBlock::Kind kind, const std::string& text) {
    if (!text.empty()) pieces.push_back({kind, std::exchange(last_kind_, kind) != kind, text});
  };
  // A step does not say in which order its parts were written. The rest of a call that has begun
  // must come first, and a new call last, since it may still be open.
  auto call = step.tool_calls.begin();
  for (; call != step.tool_calls.end() && call->index < num_calls_; ++call) {
    pieces.push_back({kToolUse, /*is_first_piece=*/false, call->arguments});
  }
  add_text(kThinking, step.reasoning);
  add_text(kText, step.text);
  for (; call != step.tool_calls.end(); ++call) {
    pieces.push_back({kToolUse, call->index == num_calls_, call->arguments, call->id, call->name});
    num_calls_ = call->index + 1;
    last_kind_ = kToolUse;
  }
  return pieces;
}

}  // namespace kvrelay::http::anthropic
