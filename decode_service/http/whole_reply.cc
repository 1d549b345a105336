#include <cstdint>
#include <utility>

#include "decode_service/http/replies.h"
#include "decode_service/serving/reply_limits.h"

namespace kvrelay::http {
namespace {

class WholeReply final : public Replies {
 public:
  WholeReply(int num_prompts, std::unique_ptr<BodyWriter> writer)
      : writer_(std::move(writer)), num_open_prompts_(num_prompts) {}

  absl::Status Add(int prompt, GenerationUpdate update) override {
    writer_->Note(prompt, update);
    for (const ChoiceStep& step : update.steps) {
      writer_->Add(prompt, step);
      num_entries_ += EntriesOf(step);
    }
    // The update that passes the limit may be the last one. The answer is then only the error.
    absl::Status status = ValidateReplySize(num_entries_);
    if (status.ok() && update.outcome) --num_open_prompts_;
    return status;
  }

  absl::StatusOr<std::string> Read(size_t size_bytes) override {
    std::string text;
    while (num_open_prompts_ == 0 && text.size() < size_bytes && !is_complete()) {
      if (json_.empty()) has_more_ = writer_->WritePart(json_);
      json_.MoveTo(text, size_bytes);
    }
    return text;
  }

  bool is_complete() const override { return !has_more_ && json_.empty(); }

  // The body begins only when nothing can fail any more.
  std::string Fail(const HttpFailure& /*failure*/) override { return ""; }

 private:
  const std::unique_ptr<BodyWriter> writer_;
  int num_open_prompts_;
  int64_t num_entries_ = 0;
  LazyText json_;
  bool has_more_ = true;
};

}  // namespace

std::unique_ptr<Replies> MakeWholeReply(const CallPlan& plan, std::unique_ptr<BodyWriter> writer) {
  return std::make_unique<WholeReply>(plan.num_prompts(), std::move(writer));
}

}  // namespace kvrelay::http
