#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "common/base/clock.h"
#include "common/transfer/nccl/lanes.h"

namespace kvrelay {

// The communicator with a peer, which has one of NCCL's for each lane, and what the hand-offs that
// use it must know about it.
struct PeerCommunicator {
  PeerCommunicator(std::string peer, uint64_t id, Lanes lanes = {})
      : peer(std::move(peer)), id(id), lanes(lanes) {}

  const std::string peer;  // the other worker's id
  const uint64_t id;
  const Lanes lanes;
  int64_t sequence = 0;                       // of the next transfer; needs the device lock
  std::atomic<bool> is_connected = false;     // and has passed its probe
  std::unique_ptr<LaneCommunicators> device;  // only for the CommunicatorThread
};

// A worker's communicators, at most one for each peer, and the times at which peers that failed may
// be tried again. Thread-safe. The caller must abort any communicator that leaves the table.
class CommunicatorTable {
 public:
  // A communicator gives way to a new one only after this long without use. With more peers than
  // communicators, some peers then stay with gRPC, and do not keep evicting each other.
  static constexpr std::chrono::seconds kIdleTime{60};

  CommunicatorTable(int max_communicators, Duration first_backoff)
      : max_communicators_(max_communicators), first_backoff_(first_backoff) {}

  // Null if there is none. Counts as a use.
  std::shared_ptr<PeerCommunicator> Find(const std::string& peer, TimePoint now);

  // Returns the communicators that this one displaced: the peer's last, and idle ones. Each counts
  // as its lanes on one rank, which take memory. Fails, changing nothing, if too few are idle.
  absl::StatusOr<std::vector<std::shared_ptr<PeerCommunicator>>> Add(
      std::shared_ptr<PeerCommunicator> communicator, TimePoint now);

  // Returns whether it was there.
  bool Remove(const PeerCommunicator& communicator);

  // Each failure in a row doubles the backoff.
  void NoteFailure(const std::string& peer, TimePoint now);
  void NoteSuccess(const std::string& peer);
  bool MayTry(const std::string& peer, TimePoint now) const;

  std::vector<std::shared_ptr<PeerCommunicator>> All() const;

 private:
  struct Entry {
    std::shared_ptr<PeerCommunicator> communicator;
    TimePoint last_use;
  };
  struct Backoff {
    Duration length{};
    TimePoint end;
  };

  const int max_communicators_;
  const Duration first_backoff_;
  mutable std::mutex mutex_;
  std::map<std::string, Entry> communicators_;
  std::map<std::string, Backoff> backoffs_;
};

}  // namespace kvrelay
