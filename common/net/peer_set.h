#pragma once

#include <absl/status/status.h>

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "common/base/clock.h"
#include "common/net/grpc_setup.h"

namespace kvrelay {

// The workers that some DNS names resolve to, with a channel to each. The names are resolved again
// on a timer, because gRPC would do so only after its connections had failed. A worker that has
// been set aside after a failure is probed until it is healthy again. Thread-safe.
class PeerSet {
 public:
  // The state of a member's channel, from best to worst.
  enum class Link { kConnected, kPending, kFailed };

  struct Member {
    std::string address;
    Link link = Link::kPending;
    absl::Status failure;       // Why the worker is set aside. OK if it is not.
    bool fails_slowly = false;  // Whether a failure took long to show, as a timeout does.
  };

  // Resolves the names once before it returns. `kind` is what the log calls a member. If it is
  // empty, nothing is logged.
  PeerSet(std::string kind, std::vector<Address> names, Credentials credentials, Duration period);

  std::vector<Member> members() const;
  // The names that have no address at present.
  std::vector<Address> empty_names() const;
  // Returns the channel to a member, or null if the address is no longer one. A failed channel is
  // replaced first, since it would refuse calls until gRPC's next retry even if the worker is back.
  // Each `lane` has a connection of its own, for transfers that one would not carry fast enough.
  std::shared_ptr<grpc::Channel> ChannelTo(const std::string& address, int lane = 0);
  const Credentials& credentials() const { return credentials_; }

  // Marks a worker as failed until a probe succeeds. The delay before the first probe doubles with
  // each failure in a row.
  void SetAside(const std::string& address, absl::Status failure, bool was_slow = false);
  void NoteSuccess(const std::string& address);

  // Resolves the names now, unless another thread starts a look-up first. Blocks.
  void Refresh();

 private:
  struct Entry {
    Address address;
    std::string host;
    std::shared_ptr<grpc::Channel> channel;
    std::map<int, std::shared_ptr<grpc::Channel>> other_lanes;
    absl::Status failure;
    bool fails_slowly = false;
    int num_failures = 0;
    TimePoint next_probe = TimePoint::max();
  };

  void RefreshAndProbe(const std::stop_token& stop);
  void Probe(const std::string& address, const std::stop_token& stop);

  const std::string kind_;
  const std::vector<Address> names_;
  const Credentials credentials_;
  const Duration period_;

  std::mutex resolving_;                        // Guards the next two members.
  std::vector<std::vector<Address>> resolved_;  // The addresses of each name.
  TimePoint resolved_at_;

  mutable std::mutex mutex_;  // Guards `entries_` and `empty_names_`.
  std::condition_variable_any changed_;
  std::map<std::string, Entry> entries_;
  std::vector<Address> empty_names_;
  std::jthread thread_;  // Declared last, since it uses all the other members.
};

}  // namespace kvrelay
