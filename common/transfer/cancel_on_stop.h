#pragma once

#include <functional>
#include <optional>
#include <stop_token>
#include <utility>

#include "common/transfer/transport.h"

namespace kvrelay {

// Cancels a transport when a stop is requested, except while it is suspended. Not thread-safe.
class CancelOnStop {
 public:
  CancelOnStop(std::stop_token stop, ReceivingTransport& transport)
      : stop_(std::move(stop)), transport_(transport) {
    Resume();
  }

  // Returns false if the stop has come already.
  [[nodiscard]] bool Suspend() {
    callback_.reset();
    return !stop_.stop_requested();
  }

  // A stop that came in the meantime takes effect now.
  void Resume() {
    callback_.emplace(stop_, [this] { transport_.Cancel(); });
  }

 private:
  const std::stop_token stop_;
  ReceivingTransport& transport_;
  std::optional<std::stop_callback<std::function<void()>>> callback_;
};

}  // namespace kvrelay
