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

// The workers behind some names, with a channel to each. gRPC would resolve a name again only once
// its connections had failed, so this does on a timer. A worker that is set aside is probed until
// it is back. Thread-safe.
class PeerSet {
 public:
  // Best first.
  enum class Link { kConnected, kPending, kFailed };

  struct Member {
    std::string address;
    Link link = Link::kPending;
    absl::Status failure;       // why it is set aside, if it is
    bool fails_slowly = false;  // whether finding that out took long
  };

  // Resolves the names once before it returns. `kind` is what the log calls a member.
  PeerSet(std::string kind, std::vector<Address> names, Credentials credentials, Duration period);

  std::vector<Member> members() const;
  // Null if it is no member any more. One that has failed is replaced, since it would refuse calls
  // until gRPC's next retry although the worker may be back.
  std::shared_ptr<grpc::Channel> ChannelTo(const std::string& address);
  const Credentials& credentials() const { return credentials_; }

  // The first probe comes later with each failure in a row.
  void SetAside(const std::string& address, absl::Status failure, bool was_slow = false);
  void NoteSuccess(const std::string& address);

  // Resolves the names now, unless that has only just been done. Blocks.
  void Refresh();

 private:
  struct Entry {
    Address address;
    std::string host;
    std::shared_ptr<grpc::Channel> channel;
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

  std::mutex resolving_;                        // guards the next two
  std::vector<std::vector<Address>> resolved_;  // for each name
  TimePoint resolved_at_;

  mutable std::mutex mutex_;  // guards the entries
  std::condition_variable_any changed_;
  std::map<std::string, Entry> entries_;
  std::jthread thread_;  // last, since it uses all of the above
};

}  // namespace kvrelay
