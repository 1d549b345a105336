#pragma once

#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>

#include "common/base/clock.h"

namespace kvrelay::hub {

// Reports one download: a bar on a terminal, otherwise a line every few seconds. Not thread-safe.
class Progress {
 public:
  // `out` may be null. `done_bytes` is what an earlier try has downloaded.
  Progress(std::FILE* out, std::string name, int64_t done_bytes,
           std::optional<int64_t> total_bytes);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  // Prints where the download ended.
  ~Progress();

  void Update(int64_t done_bytes);

 private:
  void Print();

  std::FILE* out_;
  bool is_terminal_;
  std::string name_;
  int64_t first_bytes_;
  int64_t done_bytes_;
  std::optional<int64_t> total_bytes_;  // A mirror may not report it.
  TimePoint start_ = Clock::now();
  TimePoint last_print_ = start_;
};

}  // namespace kvrelay::hub
