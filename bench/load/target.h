// A server under test, whichever way it is reached.
#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/status/statusor.h>

#include <memory>

#include "bench/load/options.h"
#include "bench/load/plan.h"
#include "bench/load/record.h"
#include "common/base/clock.h"

namespace kvrelay::load {

// One streaming request and its measurements. The target's thread owns it until `done` is called.
class Call {
 public:
  std::string text;  // The prompt, unless there are messages.
  std::vector<Message> messages;
  int max_tokens = 0;
  int num_choices = 1;
  // Makes the call a fixed amount of work. It also turns off the sampling settings that a server
  // may take from the model, since a top_k of 1 would make it greedy whatever its temperature.
  bool ignores_eos = false;
  float temperature = 0;
  uint64_t seed = 0;
  TimePoint scheduled;
  absl::AnyInvocable<void()> done;

  Record record;

  void NoteSent() { record.lag_ms = ToMillis(Clock::now() - scheduled); }
  // Records `count` tokens that arrived together, and adds their text to the answer.
  void NoteTokens(int choice, int count, std::string_view piece, bool is_finished);
  // Records a failure, unless there has been one already.
  void Fail(std::string kind, std::string_view message);
  // Completes the record and calls `done`, which may destroy this object.
  void End();

 private:
  struct Choice {
    std::optional<TimePoint> first_token;
    TimePoint last_token;
    bool is_finished = false;
    // When it finished, if no token came with the finish reason.
    std::optional<TimePoint> bare_finish;
  };

  std::vector<Choice> choices_;
  int num_seen_tokens_ = 0;
};

class Target {
 public:
  explicit Target(ServerDescription description) : description_(std::move(description)) {}
  // Every call must have ended first.
  virtual ~Target() = default;

  // Starts a call without blocking. The call ends within --timeout.
  virtual void Start(Call& call) = 0;
  // Makes the open calls end soon, as failures.
  virtual void CancelAll() = 0;

  const ServerDescription& description() const { return description_; }

 private:
  const ServerDescription description_;
};

// Both fail unless the server answers.
absl::StatusOr<std::unique_ptr<Target>> ConnectOverGrpc(const Options& options);
absl::StatusOr<std::unique_ptr<Target>> ConnectOverHttp(const Options& options);

}  // namespace kvrelay::load
