#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <condition_variable>
#include <set>
#include <vector>

#include "common/base/log.h"
#include "common/transfer/link_table.h"
#include "common/transfer/link_thread.h"
#include "kvrelay/v1/prefill.pb.h"

namespace kvrelay {

struct LinkOptions {
  int max_links = 8;
  Duration stall_timeout{};
  // Whether it is worth a warning that a peer cannot have a link.
  bool is_expected = false;
};

struct LinkTotals {
  std::atomic<int64_t> num_made = 0;
  std::atomic<int64_t> num_failed = 0;
  std::atomic<int64_t> size_bytes = 0;  // of KV that arrived
};

// A worker's share of all that moves from GPU to GPU. Thread-safe, and no call waits without end.
//
// Transfers have no tags, and two that one device has posted may wait for each other. So a worker
// has one turn, and posts only while it holds that and its peer has agreed. A sender takes its own
// turn and then asks for the receiver's. Nobody waits long for one: the chunks go over gRPC
// instead.
class LinkHub {
 public:
  // The turn and a parcel return when their last copy has gone.
  using Turn = std::shared_ptr<void>;
  struct Transfer {
    Turn turn;
    std::shared_ptr<StagingBuffer> parcel;
    std::shared_ptr<Link> link;
  };

  static constexpr int kNumParcels = 4;

  // Throws as `factory` does.
  LinkHub(std::unique_ptr<CommunicatorFactory> factory, const LinkOptions& options);
  // Never returns if is_stuck().
  ~LinkHub();

  const v1::LinkEnd& end() const { return end_; }
  // Whether a link to `peer` could work. Logs why not.
  bool Suits(const v1::LinkEnd& peer);

  // Both are null if others keep them for long.
  Turn TakeTurn();
  std::shared_ptr<StagingBuffer> TakeStagingBuffer();

  LinkTable& table() { return table_; }
  // A link that is yet to connect, in place of any other to that peer.
  absl::StatusOr<std::shared_ptr<Link>> Add(const std::string& peer, uint64_t id);
  void Remove(std::shared_ptr<Link> link);
  // The same after a failure, which is logged. The peer is not tried again for a while.
  void Fail(const std::shared_ptr<Link>& link, const absl::Status& cause);
  // Logs why there is no link to `peer`, and pauses as Fail() does.
  void PassOver(const std::string& peer, std::string_view why);

  // For whoever has the turn: the same invitation until it is used up.
  absl::StatusOr<std::string> Invitation(TimePoint deadline);
  void UseUpInvitation() { invitation_.clear(); }
  void NoteConnected(const Link& link);

  // Connects first if there is an invitation. After a failure the link is aborted, and holds on to
  // the turn and the parcel until that is done.
  absl::Status Move(const Transfer& transfer, const std::string& invitation, bool sends,
                    TimePoint deadline);

  // Whether the library has failed to return. The process is then beyond repair.
  bool is_stuck() const { return thread_.IsStuck(options_.stall_timeout); }
  LinkTotals& totals() { return totals_; }

 private:
  void Abort(std::shared_ptr<Link> link);
  void LogOnce(const std::string& line);

  const std::unique_ptr<CommunicatorFactory> factory_;
  const LinkOptions options_;
  v1::LinkEnd end_;
  LinkTable table_;
  LinkTotals totals_;
  std::string invitation_;
  std::atomic<int> num_open_invitations_ = 0;

  std::mutex mutex_;  // guards what follows
  std::condition_variable returned_;
  std::optional<TimePoint> turn_taken_;
  std::vector<std::unique_ptr<StagingBuffer>> parcels_;
  std::set<std::string> logged_;

  LinkThread thread_;  // last, since its tasks use all of the above
};

}  // namespace kvrelay
