#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/log.h"
#include "common/transfer/nccl/communicator_table.h"
#include "common/transfer/nccl/communicator_thread.h"
#include "kvrelay/v1/prefill.pb.h"

namespace kvrelay {

struct CommunicatorOptions {
  int max_communicators = 8;
  Duration stall_timeout{};
  // Whether the user asked for NCCL. If so, falling back to gRPC with a peer is logged as a
  // warning.
  bool is_expected = false;
};

struct CommunicatorTotals {
  std::atomic<int64_t> num_made = 0;
  std::atomic<int64_t> num_failed = 0;
  std::atomic<int64_t> size_bytes = 0;  // of KV that arrived
};

// A worker's communicators and staging buffers, which all its hand-offs share. Thread-safe, and
// every wait is bounded.
//
// NCCL's transfers have no tags, and two that one device has posted may wait for each other. So
// each worker has one device lock, and posts a transfer only while it holds that lock and its peer
// has agreed. A sender takes its own lock, and then asks the receiver to take its. Nobody waits
// long for a lock: the chunks go over gRPC instead.
class CommunicatorPool {
 public:
  // The lock and a staging buffer are released when their last copy has gone.
  using DeviceLock = std::shared_ptr<void>;
  struct Transfer {
    DeviceLock lock;
    std::shared_ptr<LaneBuffers> buffer;
    std::shared_ptr<PeerCommunicator> communicator;
  };

  static constexpr int kNumStagingBuffers = 4;

  // Throws whatever the factories throw.
  CommunicatorPool(RankFactories factories, const CommunicatorOptions& options);
  // Never returns if is_stuck().
  ~CommunicatorPool();

  // How this worker describes itself to a peer.
  const v1::LinkEnd& end() const { return end_; }
  // Whether a communicator with `peer` could work. Logs why not.
  bool Suits(const v1::LinkEnd& peer);
  Lanes LanesTo(const v1::LinkEnd& peer) const {
    return {1 + end_.other_device_ids_size(), 1 + peer.other_device_ids_size()};
  }

  // Each returns null if other hand-offs keep it waiting for long.
  DeviceLock TryLock();
  std::shared_ptr<LaneBuffers> TakeStagingBuffer();

  CommunicatorTable& table() { return table_; }
  // Adds a communicator that has not connected yet. It replaces any other with that peer.
  absl::StatusOr<std::shared_ptr<PeerCommunicator>> Add(const std::string& peer, uint64_t id,
                                                        Lanes lanes);
  // Aborts a communicator, if it is still in the table.
  void Remove(std::shared_ptr<PeerCommunicator> communicator);
  // Logs a failure and removes the communicator. Its peer is not tried again for a while.
  void Fail(const std::shared_ptr<PeerCommunicator>& communicator, const absl::Status& cause);
  // Logs why there is no communicator with `peer`, and backs off as Fail() does.
  void PassOver(const std::string& peer, std::string_view why);

  // Returns the addresses that a receiver is to dial, which stay the same until UseUpInvitation().
  // The caller of either must hold the device lock.
  absl::StatusOr<std::string> Invitation(Lanes lanes, TimePoint deadline);
  void UseUpInvitation(Lanes lanes) {
    invitations_.erase(invitations_.begin(), invitations_.begin() + lanes.count());
  }

  // Connects and moves the probe, which may take NCCL most of a minute, and so returns at once. The
  // lock is held meanwhile. A receiver gives the probe's `checksum`.
  void StartConnecting(Transfer probe, std::string invitation, std::optional<uint64_t> checksum);

  // Sends or receives the staging buffer. After a failure the communicator is aborted, and the lock
  // and the buffer are held until that is done.
  absl::Status Move(const Transfer& transfer, TimePoint deadline);

  // Whether a call into NCCL has failed to return. Only a restart of the process repairs that.
  bool is_stuck() const { return thread_.IsStuck(options_.stall_timeout); }
  CommunicatorTotals& totals() { return totals_; }

 private:
  void Abort(std::shared_ptr<PeerCommunicator> communicator);
  // These two run on the thread.
  absl::Status AwaitIdle(LaneCommunicators& communicator, TimePoint deadline) const;
  absl::Status Connect(const Transfer& probe, const std::string& invitation,
                       std::optional<uint64_t> checksum, TimePoint deadline);
  void LogOnce(const std::string& line);

  const RankFactories factories_;
  const CommunicatorOptions options_;
  v1::LinkEnd end_;
  CommunicatorTable table_;
  CommunicatorTotals totals_;
  std::vector<std::string> invitations_;  // Those that no peer has been given.
  std::atomic<int> num_open_invitations_ = 0;
  std::atomic<bool> is_closing_ = false;

  std::mutex mutex_;  // guards what follows
  std::condition_variable returned_;
  std::optional<TimePoint> locked_since_;
  std::vector<std::unique_ptr<LaneBuffers>> free_buffers_;
  std::set<std::string> logged_;

  CommunicatorThread thread_;  // last, since its tasks use all of the above
};

}  // namespace kvrelay
