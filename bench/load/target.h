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

// One streaming request, and what has come of it. The target's thread has it until `done`.
class Call {
 public:
  std::string text;  // the prompt, unless there are messages
  std::vector<Message> messages;
  int max_tokens = 0;
  int num_choices = 1;
  // Such a call is a fixed amount of work. It also turns off the sampling settings that a server
  // may take from the model, as a top_k of 1 would make it greedy whatever its temperature.
  bool ignores_eos = false;
  float temperature = 0;
  uint64_t seed = 0;
  TimePoint scheduled;
  absl::AnyInvocable<void()> done;

  Record record;

  void NoteSent() { record.lag_ms = ToMillis(Clock::now() - scheduled); }
  // Tokens that come together have no gaps between them. With none, it only adds the text.
  void NoteTokens(int choice, int count, std::string_view piece, bool is_finished);
  // Keeps the first.
  void Fail(std::string kind, std::string_view message);
  // Completes the record and calls `done`, after which this may be gone.
  void End();

 private:
  struct Choice {
    std::optional<TimePoint> first_token;
    TimePoint last_token;
    bool is_finished = false;
    std::optional<TimePoint> bare_finish;  // when it finished, if no token came with that
  };

  std::vector<Choice> choices_;
  int num_seen_tokens_ = 0;
};

class Target {
 public:
  // No call may be open.
  virtual ~Target() = default;

  // Does not block. The call ends within the timeout.
  virtual void Start(Call& call) = 0;
  // Ends the open calls soon, as failures.
  virtual void CancelAll() = 0;
};

// Both fail unless the server answers.
absl::StatusOr<std::unique_ptr<Target>> ConnectOverGrpc(const Options& options);
absl::StatusOr<std::unique_ptr<Target>> ConnectOverHttp(const Options& options);

}  // namespace kvrelay::load
