#include "decode_service/http/call.h"

#include <chrono>
#include <functional>
#include <stop_token>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "common/server/http_errors.h"
#include "decode_service/http/replies.h"

namespace kvrelay::openai {
namespace {

// How much of the body is formatted at a time. The server's thread also answers the probes.
constexpr size_t kSliceBytes = 64 << 10;
// Proxies close a connection that stays silent, commonly after 30 or 60 seconds.
constexpr std::chrono::seconds kKeepAlivePeriod(3);

// After Start(), it runs on the HTTP server's thread, so that a large reply holds up no other
// request's output. It formats the next slice of the body only when the last has been sent.
class Call : public std::enable_shared_from_this<Call> {
 public:
  Call(std::shared_ptr<HttpExchange> exchange, Caller caller, Completion completion,
       std::shared_ptr<const PromptEncoder> encoder)
      : exchange_(std::move(exchange)),
        caller_(std::move(caller)),
        completion_(std::move(completion)),
        encoder_(std::move(encoder)),
        replies_(Replies::Create(completion_, encoder_->tokenizer())) {}

  void Start(const Inference& inference) {
    if (completion_.format.streams) ScheduleKeepAlive();
    const auto sink = [self = shared_from_this()](int prompt, GenerationUpdate update) {
      self->exchange_->Post([self, prompt, update = std::move(update)]() mutable {
        self->OnUpdate(prompt, std::move(update));
      });
    };
    inference.StartBatch(completion_.batch, sink, cancel_.get_token());
  }

 private:
  void OnUpdate(int prompt, GenerationUpdate update) {
    if (!failure_.ok()) return;
    failure_ = update.outcome.value_or(absl::OkStatus());
    if (failure_.ok()) failure_ = replies_->Add(prompt, std::move(update));
    if (!failure_.ok()) cancel_.request_stop();
    SendMore();
  }

  void SendMore() {
    if (is_sending_ || has_ended_) return;
    if (has_begun_ && exchange_->hung_up().stop_requested()) return End("");
    std::string slice = replies_->Read(kSliceBytes);
    if (!failure_.ok() && slice.empty()) return Fail();
    if (failure_.ok() && replies_->is_complete()) return End(std::move(slice));
    if (!slice.empty()) Send(std::move(slice));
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
    if (!has_begun_ && !completion_.format.streams)
      return exchange_->Reply(Success(std::move(last_bytes)));
    Write(std::move(last_bytes));
    exchange_->End();
  }

  // Only a stream can have begun, since any other answer waits for all of its generations.
  void Fail() {
    if (has_begun_) return End(Cat("data: ", HttpError(failure_).body, "\n\n"));
    has_ended_ = true;
    exchange_->Reply(Labelled(HttpError(failure_)));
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
    if (!completion_.format.streams) return Labelled({200, std::move(body), kJsonType});
    // X-Accel-Buffering tells nginx to pass on each event as it comes.
    return Labelled({200,
                     std::move(body),
                     "text/event-stream",
                     {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}});
  }

  HttpResponse Labelled(HttpResponse response) const {
    response.headers["X-Request-Id"] = completion_.id();
    return response;
  }

  const std::shared_ptr<HttpExchange> exchange_;
  const Caller caller_;
  const Completion completion_;
  const std::shared_ptr<const PromptEncoder> encoder_;
  const std::unique_ptr<Replies> replies_;
  std::stop_source cancel_;
  const std::stop_callback<std::function<void()>> on_hang_up_{exchange_->hung_up(),
                                                              [this] { cancel_.request_stop(); }};
  absl::Status failure_;  // The first one. It is sent after the output that came before it.
  bool has_begun_ = false;
  bool is_sending_ = false;
  bool was_silent_ = true;  // Since the last keep-alive was due.
  bool has_ended_ = false;
};

}  // namespace

void StartCall(std::shared_ptr<HttpExchange> exchange, Caller caller, Completion completion,
               const Serving& serving) {
  std::make_shared<Call>(std::move(exchange), std::move(caller), std::move(completion),
                         serving.encoder())
      ->Start(serving.inference());
}

}  // namespace kvrelay::openai
