#pragma once

#include <unistd.h>

#include <stop_token>
#include <string>
#include <thread>
#include <utility>

#include "common/base/log.h"
#include "common/base/pause.h"

namespace kvrelay {

// Ends the process after `timeout`, whatever hangs, unless the result is destroyed before.
[[nodiscard]] inline std::jthread ExitAfter(Duration timeout, std::string cause) {
  return std::jthread([timeout, cause = std::move(cause)](const std::stop_token& stop) {
    Pause(timeout, stop);
    if (stop.stop_requested()) return;
    LogError(cause, "; exiting now");
    _exit(1);
  });
}

}  // namespace kvrelay
