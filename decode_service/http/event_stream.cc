#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "decode_service/http/replies.h"
#include "decode_service/serving/reply_limits.h"

namespace kvrelay::http {
namespace {

absl::Status OtherStream() {
  return InvalidArgument(
      "resume does not fit the stream that this request makes on this worker; send the same "
      "request "
      "again, to a worker with the same model and limits");
}

// Frames events, gives them their ids, and drops those that the client has already.
class EventFramer final : public Events {
 public:
  explicit EventFramer(const CallPlan& plan)
      : received_ids_(plan.received().ids), origin_(plan.origin()), has_ids_(plan.is_resumable()) {}

  LazyText& Start(std::string_view name) override {
    EndEvent();
    std::string head;
    if (has_ids_) {
      const std::string id = FormatEventId(num_events_, std::exchange(marks_, {}), origin_);
      if (is_repeating()) {
        has_diverged_ |= id != received_ids_[num_events_++];
        return repeated_;
      }
      ++num_events_;
      head = Cat("id: ", id, "\n");
    }
    text_.Append(Cat(head, name.empty() ? "" : Cat("event: ", name, "\n"), "data: "));
    is_in_event_ = true;
    return text_;
  }

  void EndEvent() {
    if (std::exchange(is_in_event_, false)) text_.Append("\n\n");
    // Repeated events are formatted all the same, since a writer may keep count while it does so.
    while (!repeated_.empty()) {
      constexpr size_t kPieceBytes = 64 << 10;
      std::string dropped;
      repeated_.MoveTo(dropped, kPieceBytes);
    }
  }

  // The next event's id will carry the mark.
  void Mark(StreamMark mark) {
    if (has_ids_) marks_.push_back(mark);
  }
  void set_session_revision(int64_t revision) { origin_.session_revision = revision; }
  // Later events are always sent, and are no part of what a client resumes.
  void StopIds() { has_ids_ = false; }

  bool is_repeating() const { return num_events_ < received_ids_.size(); }
  // Whether a repeated event had another id than the client's.
  bool has_diverged() const { return has_diverged_; }
  LazyText& text() { return text_; }
  const LazyText& text() const { return text_; }

 private:
  const std::vector<std::string>& received_ids_;
  ReplyOrigin origin_;
  bool has_ids_;
  std::vector<StreamMark> marks_;
  size_t num_events_ = 0;
  bool is_in_event_ = false;
  bool has_diverged_ = false;
  LazyText text_;
  LazyText repeated_;
};

// Passes steps to the writer as the client reads. In a stream that resumes, the resumed steps come
// first, in the order in which the first worker wrote them.
class EventStream final : public Replies {
 public:
  EventStream(const CallPlan& plan, std::unique_ptr<EventWriter> writer)
      : plan_(plan),
        writer_(std::move(writer)),
        events_(plan),
        choices_(static_cast<size_t>(plan.num_prompts()) * plan.num_choices()),
        has_started_(plan.num_prompts()),
        num_open_prompts_(plan.num_prompts()) {}

  absl::Status Add(int prompt, GenerationUpdate update) override {
    if (backlog_bytes_ > kMaxUnreadBytes) return ReaderTooSlow();
    const size_t size_bytes = HeldBytes(update);
    backlog_bytes_ += size_bytes;
    Unread& unread = backlog_.emplace_back(Unread{prompt, std::move(update), size_bytes});
    if (has_started_[prompt]) return absl::OkStatus();
    has_started_[prompt] = true;
    if (!events_.is_repeating()) return absl::OkStatus();
    // Only a turn that had already taken effect ends without having started.
    if (unread.update.request_id.empty()) {
      return absl::AlreadyExistsError("this turn has taken effect; the session has its answer");
    }
    for (ChoiceStep& step : std::exchange(unread.update.resumed_steps, {})) {
      if (plan_.has_logprobs()) step.logprobs = Logprobs{.sampled = {step.token, 0}};
      choices_[prompt * plan_.num_choices() + step.choice].resumed.push_back(std::move(step));
    }
    Note(unread);
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Read(size_t size_bytes) override {
    std::string text;
    while (text.size() < size_bytes) {
      if (events_.text().empty()) {
        if (has_ended_ || !WriteMore()) break;
        events_.EndEvent();
      }
      if (events_.has_diverged() || (has_ended_ && events_.is_repeating())) {
        events_.text() = {};
        has_ended_ = true;
        return OtherStream();
      }
      events_.text().MoveTo(text, size_bytes);
    }
    return text;
  }

  bool is_complete() const override { return has_ended_ && events_.text().empty(); }

  std::string Fail(const HttpFailure& failure) override {
    events_.StopIds();
    writer_->Fail(failure, events_);
    events_.EndEvent();
    std::string text;
    events_.text().MoveTo(text, SIZE_MAX);
    return text;
  }

 private:
  struct Unread {
    int prompt;
    GenerationUpdate update;
    size_t size_bytes;
    bool is_noted = false;
    size_t num_written = 0;
  };

  struct Choice {
    bool is_open = false;
    std::vector<ChoiceStep> resumed;
    size_t num_replayed = 0;
  };

  void Note(Unread& unread) {
    if (!std::exchange(unread.is_noted, true)) writer_->Note(unread.prompt, unread.update);
  }

  // Makes the next call of the writer. Returns false if that has to wait for an update.
  bool WriteMore() {
    if (!has_begun_) {
      if (backlog_.empty()) return false;
      has_begun_ = true;
      Note(backlog_.front());
      events_.set_session_revision(backlog_.front().update.session_revision);
      writer_->Begin(events_);
      return true;
    }
    if (num_replayed_ < plan_.received().marks.size()) return Replay();
    for (; !backlog_.empty(); backlog_.pop_front()) {
      Unread& next = backlog_.front();
      Note(next);
      if (next.num_written < next.update.steps.size()) {
        const ChoiceStep& step = next.update.steps[next.num_written];
        if (Open(next.prompt, step.choice)) return true;
        ++next.num_written;
        Write(next.prompt, step);
        return true;
      }
      if (next.update.outcome) --num_open_prompts_;
      backlog_bytes_ -= next.size_bytes;
    }
    if (num_open_prompts_ > 0) return false;
    has_ended_ = true;
    writer_->End(events_);
    return true;
  }

  // A mark that does not fit shows as an id that differs from the client's.
  bool Replay() {
    const int index = plan_.received().marks[num_replayed_].choice;
    const int prompt = index / plan_.num_choices();
    if (!has_started_[prompt]) return false;
    ++num_replayed_;
    Choice& choice = choices_[index];
    if (!Open(prompt, index % plan_.num_choices()) && choice.num_replayed < choice.resumed.size()) {
      Write(prompt, choice.resumed[choice.num_replayed++]);
    }
    return true;
  }

  // Returns false if the choice was open already.
  bool Open(int prompt, int choice) {
    const int index = prompt * plan_.num_choices() + choice;
    if (std::exchange(choices_[index].is_open, true)) return false;
    events_.Mark({index});
    writer_->OpenChoice(prompt, choice, events_);
    return true;
  }

  void Write(int prompt, const ChoiceStep& step) {
    events_.Mark({prompt * plan_.num_choices() + step.choice, step.token,
                  step.finish_reason != FinishReason::kNone});
    writer_->Write(prompt, step, events_);
  }

  const CallPlan& plan_;
  const std::unique_ptr<EventWriter> writer_;
  EventFramer events_;
  std::vector<Choice> choices_;
  std::vector<bool> has_started_;  // Whether each prompt has had an update.
  int num_open_prompts_;           // Those whose last update has not been written.
  std::deque<Unread> backlog_;
  size_t backlog_bytes_ = 0;
  size_t num_replayed_ = 0;  // Counts the marks that the client sent.
  bool has_begun_ = false;
  bool has_ended_ = false;
};

}  // namespace

std::unique_ptr<Replies> MakeEventStream(const CallPlan& plan,
                                         std::unique_ptr<EventWriter> writer) {
  return std::make_unique<EventStream>(plan, std::move(writer));
}

size_t HeldBytes(const GenerationUpdate& update) {
  size_t size_bytes = sizeof(update);
  for (const ChoiceStep& step : update.steps) {
    size_bytes += sizeof(step) + step.text.size() + step.reasoning.size();
    for (const ToolCallDelta& call : step.tool_calls)
      size_bytes += sizeof(call) + call.arguments.size();
    if (step.logprobs) size_bytes += sizeof(TokenLogprob) * step.logprobs->top.size();
  }
  return size_bytes;
}

}  // namespace kvrelay::http
