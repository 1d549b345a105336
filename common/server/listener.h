#pragma once

#include <absl/status/statusor.h>
#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "common/base/clock.h"
#include "common/net/address.h"

namespace kvrelay {

struct ListenerOptions {
  // The part of the process's limit on open files that this port's connections may take.
  double descriptor_share = 1.0 / 3;
  // How long a new connection may stay without sending anything.
  Duration silence_timeout = std::chrono::seconds(120);
  // Whether to ignore the host, and listen on all IPv4 and IPv6 addresses.
  bool takes_every_address = false;
};

// A TCP port, and a thread that accepts a bounded number of connections on it. Thread-safe.
//
// Both HTTP and gRPC clients speak first, so the listener keeps each connection until its first
// byte arrives. At the bound it closes the oldest of those silent connections to make room, and if
// there is none, the new one. gRPC's own listener has no bound, and never accepts again once the
// process has run out of descriptors.
class Listener {
 public:
  // Takes over `descriptor`, a non-blocking socket that was accepted from `listening_socket`. It
  // runs on the listener's thread.
  using Sink = std::function<void(int descriptor, int listening_socket)>;

  // Reserves the port on every address of the host. Connections are refused until Accept().
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(const Address& address,
                                                        ListenerOptions options = {});
  ~Listener();

  // Gives connections to `sink` from now on, in place of any earlier one.
  absl::Status Accept(Sink sink);

  // The address that it listens on, with the port that was picked if 0 was asked for.
  const Address& address() const { return address_; }
  size_t max_connections() const;
  // Whether a new connection would be turned away.
  bool IsFull();

 private:
  struct SilentConnection {
    int descriptor;
    int listening_socket;
    TimePoint deadline;
  };
  using SilentConnections = std::map<uint64_t, SilentConnection>;  // In order of arrival.

  Listener(Address address, ListenerOptions options);

  void Run(const std::stop_token& stop);
  // The caller of these four must hold `mutex_`.
  bool AcceptFrom(int socket);
  void HandOver(SilentConnections::iterator connection);
  void Drop(SilentConnections::iterator connection);
  bool HasRoom();

  Address address_;
  const ListenerOptions options_;
  const int epoll_;
  const int wake_;  // An eventfd that interrupts the thread's wait.
  std::vector<int> sockets_;

  std::mutex mutex_;  // Guards the members below.
  Sink sink_;
  SilentConnections silent_;
  uint64_t num_accepted_ = 0;
  // The inode of each socket that went to a sink, by descriptor. gRPC does not say when it closes
  // one, but the descriptor then no longer leads to that inode.
  std::map<int, ino_t> handed_over_;
  bool is_out_of_descriptors_ = false;
  TimePoint next_warning_;
  std::jthread thread_;
};

}  // namespace kvrelay
