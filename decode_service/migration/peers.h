#pragma once

#include <absl/status/status.h>

#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/status.h"
#include "common/net/fan_out.h"
#include "common/net/peer_set.h"
#include "decode_service/migration/membership.h"
#include "kvrelay/v1/peer.pb.h"

namespace kvrelay {

// Returns the full name of a method of PeerService.
std::string PeerMethod(std::string_view name);

// The error for a session that may be on a peer that did not answer. `problems` say which and why.
absl::Status OwnerUnreachable(const std::string& session, const std::vector<std::string>& problems);

// A unary call of PeerService.
struct PeerCall {
  std::string_view method;
  Duration timeout;
  std::stop_token cancel;
};

template <typename Response>
struct PeerReply {
  std::string address;
  absl::Status status;
  Response response;

  // Describes a failed call to the user.
  std::string Problem() const {
    return Cat("decode worker ", address, ": ",
               absl::IsUnimplemented(status) ? "it has no --peers" : MessageOf(status));
  }
};

// The decode workers behind --peers, which may include this one. Thread-safe; calls block.
class Peers {
 public:
  // `have_disks` says whether a peer that goes away can come back with its sessions.
  Peers(std::vector<Address> names, Credentials credentials, Duration resolve_period,
        bool have_disks);

  // Whether the worker has --peers, whatever the names resolve to at present.
  bool are_configured() const { return are_configured_; }
  PeerSet& channels() { return channels_; }
  // Resolves the names again, to find a peer that has only just joined.
  void Refresh() { channels_.Refresh(); }

  // Updates the membership. Returns a problem for each peer that has left with its sessions.
  std::vector<std::string> FindMissing();
  // Finds out which peers have finished draining, so that they are not missed when they leave.
  void NoteDrained(const std::stop_token& cancel);
  std::vector<PeerReply<v1::GetDrainStateResponse>> AskDrainStates(const std::stop_token& cancel);

  // Calls every peer at once. A response that `is_enough` cancels the other calls.
  template <typename Response, typename Request>
  std::vector<PeerReply<Response>> AskAll(const PeerCall& call, const Request& request,
                                          bool (*is_enough)(const Response&) = nullptr) {
    return Ask<Response>(Addresses(), call, request, is_enough);
  }

  template <typename Response, typename Request>
  PeerReply<Response> AskOne(const std::string& address, const PeerCall& call,
                             const Request& request) {
    return Ask<Response>({address}, call, request, nullptr)[0];
  }

 private:
  std::vector<std::string> Addresses() const;

  template <typename Response, typename Request>
  std::vector<PeerReply<Response>> Ask(const std::vector<std::string>& addresses,
                                       const PeerCall& call, const Request& request,
                                       bool (*is_enough)(const Response&));

  const bool are_configured_;
  const bool have_disks_;
  PeerSet channels_;
  Membership membership_;
};

template <typename Response, typename Request>
std::vector<PeerReply<Response>> Peers::Ask(const std::vector<std::string>& addresses,
                                            const PeerCall& call, const Request& request,
                                            bool (*is_enough)(const Response&)) {
  FanOut fan_out{{}, channels_.credentials(), PeerMethod(call.method), call.timeout, call.cancel};
  for (const std::string& address : addresses)
    fan_out.channels.push_back(channels_.ChannelTo(address));
  auto replies = CallAll<PeerReply<Response>>(fan_out, request, is_enough);
  for (size_t i = 0; i < replies.size(); ++i) replies[i].address = addresses[i];
  return replies;
}

}  // namespace kvrelay
