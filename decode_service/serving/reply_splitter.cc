#include "decode_service/serving/reply_splitter.h"

#include <string_view>

namespace kvrelay {

void ReplySplitter::Split(size_t text_end, ChoiceStep& step) {
  waiting_.push_back({step.token, text_end - std::exchange(text_end_, text_end)});
  text_ += step.text;

  ReplyDelta delta;
  std::string_view text = text_;
  for (; !waiting_.empty() && waiting_.front().num_bytes <= text.size(); waiting_.pop_front()) {
    const auto [token, num_bytes] = waiting_.front();
    parser_->Push(token, text.substr(0, num_bytes), delta);
    text.remove_prefix(num_bytes);
  }
  if (step.finish_reason != FinishReason::kNone) {
    // A token still waits only if a stop has cut its text.
    if (!text.empty()) parser_->Push(waiting_.front().token, text, delta);
    parser_->Finish(delta);
  }
  text_.erase(0, text_.size() - text.size());

  has_calls_ |= !delta.calls.empty();
  if (has_calls_ && step.finish_reason == FinishReason::kStop && step.stop_string.empty()) {
    step.finish_reason = FinishReason::kToolCalls;
  }
  step.text = std::move(delta.content);
  step.reasoning = std::move(delta.reasoning);
  step.tool_calls = std::move(delta.calls);
}

}  // namespace kvrelay
