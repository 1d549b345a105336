#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/base/log.h"

namespace kvrelay {

// A value that is parsed from some files, and parsed again within a second when they change. If the
// files become unreadable or invalid, that is logged and the last good value stays. Thread-safe.
template <typename T>
class Reloading {
 public:
  using Contents = std::vector<std::string>;  // One string for each path; empty for an empty path.
  using Parse = std::function<absl::StatusOr<std::shared_ptr<T>>(const Contents&)>;

  static absl::StatusOr<std::unique_ptr<Reloading>> Open(std::vector<std::string> paths,
                                                         Parse parse) {
    std::unique_ptr<Reloading> opened(new Reloading(std::move(paths), std::move(parse)));
    KVRELAY_RETURN_IF_ERROR(opened->Read());
    return opened;
  }

  std::shared_ptr<T> Get() {
    const std::lock_guard lock(mutex_);
    if (Clock::now() < next_read_) return value_;
    const absl::Status status = Read();
    if (std::exchange(last_status_, status) != status && !status.ok()) {
      LogWarning(status.message(), "; what was loaded before stays in use");
    }
    return value_;
  }

 private:
  Reloading(std::vector<std::string> paths, Parse parse)
      : paths_(std::move(paths)), parse_(std::move(parse)) {}

  absl::Status Read() {
    next_read_ = Clock::now() + std::chrono::seconds(1);
    Contents contents;
    for (const std::string& path : paths_) {
      KVRELAY_ASSIGN_OR_RETURN(contents.emplace_back(),
                               path.empty() ? std::string() : ReadFile(path));
    }
    if (contents == contents_) return absl::OkStatus();
    KVRELAY_ASSIGN_OR_RETURN(value_, parse_(contents));
    if (!contents_.empty()) LogInfo("reloaded ", paths_.front());
    contents_ = std::move(contents);
    return absl::OkStatus();
  }

  const std::vector<std::string> paths_;
  const Parse parse_;
  std::mutex mutex_;  // Guards the members below.
  TimePoint next_read_;
  absl::Status last_status_;
  Contents contents_;
  std::shared_ptr<T> value_;
};

}  // namespace kvrelay
