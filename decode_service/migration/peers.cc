#include "decode_service/migration/peers.h"

#include <absl/strings/str_join.h>

#include <chrono>
#include <utility>

namespace kvrelay {

std::string PeerMethod(std::string_view name) { return Cat("/kvrelay.v1.PeerService/", name); }

absl::Status OwnerUnreachable(const std::string& session,
                              const std::vector<std::string>& problems) {
  return Error(absl::StatusCode::kUnavailable, "the owner of session ", session,
               " cannot be reached, if it has one: ", absl::StrJoin(problems, "; "));
}

Peers::Peers(std::vector<Address> names, Credentials credentials, Duration resolve_period,
             bool have_disks)
    : are_configured_(!names.empty()),
      have_disks_(have_disks),
      channels_("decode worker", std::move(names), std::move(credentials), resolve_period) {}

std::vector<std::string> Peers::Addresses() const {
  std::vector<std::string> addresses;
  for (const PeerSet::Member& member : channels_.members()) addresses.push_back(member.address);
  return addresses;
}

std::vector<std::string> Peers::FindMissing() {
  if (!have_disks_) return {};
  std::vector<std::string> problems = membership_.Update(Addresses(), Clock::now());
  for (std::string& each : problems)
    each = Cat("decode worker ", each, ": it has left --peers without handing its sessions over");
  return problems;
}

void Peers::NoteDrained(const std::stop_token& cancel) {
  for (const auto& [address, status, state] : AskDrainStates(cancel)) {
    if (state.vacated()) membership_.NoteDrained(address, Clock::now());
  }
}

std::vector<PeerReply<v1::GetDrainStateResponse>> Peers::AskDrainStates(
    const std::stop_token& cancel) {
  return AskAll<v1::GetDrainStateResponse>({"GetDrainState", std::chrono::seconds(1), cancel},
                                           v1::GetDrainStateRequest());
}

}  // namespace kvrelay
