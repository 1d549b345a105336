// Plain TCP on 127.0.0.1: the ceiling of a transfer, and a slow link for one.
#pragma once

#include <absl/status/status.h>
#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <thread>

#include "common/net/address.h"

namespace kvrelay {

// A child process that sends bytes on request, and ends with this object or with our process.
// Make it before any thread is started.
class TcpSender {
 public:
  TcpSender();
  TcpSender(const TcpSender&) = delete;
  ~TcpSender();

  // Moves `size_bytes` from one small buffer to another, both of which stay in cache.
  absl::Status Fetch(int64_t size_bytes) const;
  pid_t pid() const { return child_; }

 private:
  int socket_ = -1;
  pid_t child_ = -1;
};

// Forwards one connection at a time to a port. The replies come at a set rate at most: time that
// the link spends idle earns no burst.
class ThrottledLink {
 public:
  explicit ThrottledLink(int target_port);
  ~ThrottledLink();

  Address address() const;
  void set_bytes_per_s(double rate) { bytes_per_s_ = rate; }

 private:
  void Serve(const std::stop_token& stop, int target_port) const;

  const int listener_;
  std::atomic<double> bytes_per_s_;
  std::jthread thread_;
};

}  // namespace kvrelay
