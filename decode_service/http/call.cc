#include "decode_service/http/call.h"

#include <atomic>
#include <chrono>
#include <functional>
#include <stop_token>
#include <string>
#include <utility>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/chat/chat_format.h"
#include "common/server/http_errors.h"
#include "decode_service/http/replies.h"
#include "decode_service/serving/generator.h"
#include "decode_service/serving/reply_limits.h"

namespace kvrelay::http {
namespace {

// How much of the body is formatted at a time. The server's thread also answers the probes.
constexpr size_t kSliceBytes = 64 << 10;
// Proxies close a connection that stays silent, commonly after 30 or 60 seconds.
constexpr std::chrono::seconds kKeepAlivePeriod(3);

// Apart from Post(), it runs on the HTTP server's thread, so that a large reply holds up no other
// request's output. It formats the next slice of the body only when the last has been sent.
class Call : public std::enable_shared_from_this<Call> {
 public:
  Call(CallPlan plan, std::unique_ptr<EventWriter> writer)
      : plan_(std::move(plan)), replies_(MakeEventStream(plan_, std::move(writer))) {}
  Call(CallPlan plan, std::unique_ptr<BodyWriter> writer)
      : plan_(std::move(plan)), replies_(MakeWholeReply(plan_, std::move(writer))) {}

  CallInlet Start() {
    if (plan_.streams()) ScheduleKeepAlive();
    return {std::bind_front(&Call::Post, shared_from_this()), cancel_.get_token()};
  }

 private:
  // The output thread must not wait, so a call fails if too much of its output is on the way to the
  // server's thread.
  void Post(int prompt, GenerationUpdate update) {
    if (has_overflowed_) return;
    if (posted_bytes_ > kMaxUnreadBytes) {
      has_overflowed_ = true;
      cancel_.request_stop();
      update = {.outcome = Overloaded("the worker generates faster than it can write JSON")};
    }
    const size_t size_bytes = HeldBytes(update);
    posted_bytes_ += size_bytes;
    exchange_->Post(
        [self = shared_from_this(), prompt, size_bytes, update = std::move(update)]() mutable {
          self->posted_bytes_ -= size_bytes;
          self->OnUpdate(prompt, std::move(update));
        });
  }

  void OnUpdate(int prompt, GenerationUpdate update) {
    if (!failure_.ok()) return;
    failure_ = update.outcome.value_or(absl::OkStatus());
    KeepTotals(update);
    if (failure_.ok()) failure_ = replies_->Add(prompt, std::move(update));
    if (!failure_.ok()) cancel_.request_stop();
    SendMore();
  }

  // A turn's last update has only its outcome. This gives it the totals of the update before, so
  // that writers can treat all updates alike.
  void KeepTotals(GenerationUpdate& update) {
    const bool is_bare = update.request_id.empty();
    const GenerationUpdate& from = is_bare ? totals_ : update;
    GenerationUpdate& to = is_bare ? update : totals_;
    to.usage = from.usage;
    to.timing = from.timing;
    to.request_id = from.request_id;
    to.seed = from.seed;
    to.session_revision = from.session_revision;
  }

  void SendMore() {
    if (is_sending_ || has_ended_) return;
    if (has_begun_ && exchange_->hung_up().stop_requested()) return End("");
    absl::StatusOr<std::string> slice = replies_->Read(kSliceBytes);
    if (!slice.ok()) {
      failure_.Update(slice.status());
      cancel_.request_stop();
      return Fail();
    }
    if (!failure_.ok() && slice->empty()) return Fail();
    if (failure_.ok() && replies_->is_complete()) return End(*std::move(slice));
    if (!slice->empty()) Send(*std::move(slice));
  }

  void Send(std::string bytes) {
    Write(std::move(bytes));
    is_sending_ = true;
    was_silent_ = false;
    exchange_->WhenSent([self = shared_from_this()] {
      self->is_sending_ = false;
      self->SendMore();
    });
  }

  void Write(std::string bytes) {
    if (std::exchange(has_begun_, true)) return exchange_->Write(std::move(bytes));
    exchange_->Begin(Success(std::move(bytes)));
  }

  void End(std::string last_bytes) {
    has_ended_ = true;
    if (!has_begun_ && !plan_.streams()) return exchange_->Reply(Success(std::move(last_bytes)));
    Write(std::move(last_bytes));
    exchange_->End();
  }

  // Only a stream can have begun, since any other answer waits for all of its generations.
  void Fail() {
    HttpFailure failure = ApiFailureOf(failure_, FieldAtFault());
    if (has_begun_) return End(replies_->Fail(failure));
    has_ended_ = true;
    exchange_->Reply(Labelled(HttpError(std::move(failure), plan_.request().error_shape)));
  }

  // Every protocol calls its list of tools `tools`.
  std::string FieldAtFault() const {
    if (!IsGrammarRefusal(failure_)) return "";
    const bool is_of_tool = MessageOf(failure_).find(kToolSchemaLabel) != std::string::npos;
    return is_of_tool ? "tools" : plan_.grammar_field();
  }

  // A stream's head waits for the first token or the first of these, so that a failure which comes
  // quickly still has its own status.
  void ScheduleKeepAlive() {
    exchange_->PostAfter(kKeepAlivePeriod, [self = shared_from_this()] {
      if (self->has_ended_) return;
      if (self->was_silent_ && !self->is_sending_) self->Send(": keep-alive\n\n");
      self->was_silent_ = true;
      self->ScheduleKeepAlive();
    });
  }

  HttpResponse Success(std::string body) const {
    if (!plan_.streams()) return Labelled({200, std::move(body), kJsonType});
    // X-Accel-Buffering tells nginx to pass on each event as it comes.
    return Labelled({200,
                     std::move(body),
                     "text/event-stream",
                     {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}});
  }

  HttpResponse Labelled(HttpResponse response) const {
    response.headers["X-Request-Id"] = plan_.origin().request_id;
    return response;
  }

  const CallPlan plan_;
  HttpExchange* const exchange_ = plan_.request().exchange.get();
  const std::unique_ptr<Replies> replies_;
  std::stop_source cancel_;
  const std::stop_callback<std::function<void()>> on_hang_up_{exchange_->hung_up(),
                                                              [this] { cancel_.request_stop(); }};
  std::atomic<size_t> posted_bytes_ = 0;
  std::atomic<bool> has_overflowed_ = false;
  GenerationUpdate totals_;
  absl::Status failure_;  // The first one. It is sent after the output that came before it.
  bool has_begun_ = false;
  bool is_sending_ = false;
  bool was_silent_ = true;  // Since the last keep-alive was due.
  bool has_ended_ = false;
};

}  // namespace

CallInlet StartCall(CallPlan plan, std::unique_ptr<EventWriter> writer) {
  return std::make_shared<Call>(std::move(plan), std::move(writer))->Start();
}

CallInlet StartCall(CallPlan plan, std::unique_ptr<BodyWriter> writer) {
  return std::make_shared<Call>(std::move(plan), std::move(writer))->Start();
}

}  // namespace kvrelay::http
