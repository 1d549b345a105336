// How residuals travel from one stage of a shared prompt to the next.
#pragma once

#include <absl/status/statusor.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <stop_token>

#include "common/base/clock.h"
#include "common/runtime/residuals.h"
#include "kvrelay/v1/prefill.pb.h"

namespace kvrelay {

// The most tokens whose residuals one message may hold.
int MaxResidualTokens(int hidden_size);

// Fills `message` with the residuals of `part`.
void WriteResiduals(const Residuals& residuals, SlotRange part, v1::PrefillResiduals& message);

// Fails with DATA_LOSS unless the message is intact, enters `layer`, and lies within `allowed`.
absl::StatusOr<Residuals> ReadResiduals(const v1::PrefillResiduals& message, int layer,
                                        SlotRange allowed, int hidden_size);

// Carries the residuals of consecutive tokens between two threads. It holds as many as it must, so
// that a stage never waits for a later one. Thread-safe.
class ResidualPipe {
 public:
  void Put(Residuals residuals);
  // Says that there will be no more.
  void Close();

  // Waits for the first residuals, and returns their position, or nullopt if there are none.
  std::optional<int> AwaitStart(const std::stop_token& stop);
  // Takes whole results of Put(), as many as fit `max_tokens` but at least one. The result is empty
  // if `deadline` or `stop` comes first.
  Residuals Take(int max_tokens, TimePoint deadline, const std::stop_token& stop);

 private:
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Residuals> pieces_;
  bool is_closed_ = false;
};

}  // namespace kvrelay
