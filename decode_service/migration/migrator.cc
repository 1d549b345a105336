#include "decode_service/migration/migrator.h"

#include <absl/strings/match.h>

#include <chrono>
#include <functional>
#include <memory>
#include <utility>

#include "common/base/log.h"
#include "common/base/pause.h"
#include "common/base/refusals.h"
#include "common/transfer/grpc_stream.h"
#include "decode_service/migration/session_messages.h"
#include "decode_service/migration/takeover.h"
#include "decode_service/sessions/kv_file.h"

namespace kvrelay {
namespace {

// A session that is moving can slip through a survey, or be gone again when it is asked for.
constexpr int kMaxSurveys = 16;
constexpr std::chrono::seconds kSettlePeriod(2);

ownership::Report ReportOf(const PeerReply<v1::LocateSessionResponse>& reply) {
  const v1::LocateSessionResponse& response = reply.response;
  return {reply.address,
          {static_cast<OwnershipState>(response.standing()), response.epoch(), response.ticket()},
          response.claimed()};
}

absl::Status UnreadableOnPeer(const PeerReply<v1::LocateSessionResponse>& reply) {
  return Error(reply.response.problem_code() == grpc::DATA_LOSS
                   ? absl::StatusCode::kDataLoss
                   : absl::StatusCode::kFailedPrecondition,
               reply.response.problem(), " on worker ", reply.address);
}

absl::Status TakeoverInDoubt(const std::string& id) {
  return Error(absl::StatusCode::kUnavailable, "the owner of session ", id,
               " cannot be reached: it was being taken over, and one of the two workers is "
               "not among --peers or has lost it");
}

}  // namespace

Migrator::Migrator(Sessions& sessions, Peers& peers, Duration stall_timeout)
    : sessions_(sessions), peers_(peers), stall_timeout_(stall_timeout) {
  if (!peers.are_configured()) return;
  sessions.table().set_fetch(std::bind_front(&Migrator::Fetch, this, Arrival::kOnRequest));
  settler_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); Pause(kSettlePeriod, stop)) {
      peers_.FindMissing();  // The membership must see peers come and go even while no call does.
      SettleAll(SessionKind::kUser, stop);
      SettleAll(SessionKind::kResponse, stop);
    }
  });
}

Migrator::~Migrator() { sessions_.table().set_fetch(nullptr); }

v1::LocateSessionResponse Migrator::Locate(const SessionKey& key) const {
  v1::LocateSessionResponse response;
  const std::optional<SessionTable::Entry> entry = sessions_.table().Inspect(key);
  if (!entry) return response;
  const Session& session = *entry->session;
  response.set_standing(static_cast<v1::Standing>(session.state()));
  response.set_epoch(session.ownership.epoch);
  response.set_ticket(session.ownership.fencing_token);
  response.set_claimed(entry->is_claimed);
  response.set_problem_code(static_cast<int>(session.problem.code()));
  response.set_problem(MessageOf(session.problem));
  return response;
}

Migrator::Findings Migrator::SurveyPeers(const Session& ours, const std::stop_token& cancel) {
  using Response = v1::LocateSessionResponse;
  v1::LocateSessionRequest request;
  *request.mutable_key() = ToProto(ours.key());
  const auto is_owner = [](const Response& response) {
    return response.standing() == v1::STANDING_OWNED;
  };
  const std::vector<PeerReply<Response>> replies =
      peers_.AskAll<Response>({"LocateSession", stall_timeout_ / 2, cancel}, request, is_owner);

  Findings findings{.problems = peers_.FindMissing()};
  for (const PeerReply<Response>& reply : replies) {
    if (!reply.status.ok()) {
      findings.problems.push_back(reply.Problem());
      continue;
    }
    findings.survey.reports.push_back(ReportOf(reply));
    if (reply.response.standing() == v1::STANDING_UNREADABLE)
      findings.unreadable.Update(UnreadableOnPeer(reply));
  }
  findings.unreadable.Update(ours.problem);
  findings.survey.is_complete = findings.problems.empty();
  return findings;
}

absl::Status Migrator::Adopt(const SessionKey& key, const std::stop_token& cancel) {
  KVRELAY_ASSIGN_OR_RETURN(SessionTable::Claim claim, sessions_.table().AcquireLocal(key, cancel));
  KVRELAY_ASSIGN_OR_RETURN(const ownership::Transition use, claim.Handle(ownership::Use()));
  if (use.send == ownership::Send::kSurvey) return Fetch(Arrival::kFromDrain, claim, cancel);
  return use.send == ownership::Send::kDone ? absl::OkStatus() : NoSuchSession(key.id);
}

absl::Status Migrator::Fetch(Arrival arrival, SessionTable::Claim& claim,
                             const std::stop_token& cancel) {
  using ownership::Send;
  const std::string id = claim.session().id;
  if (!IsSessionId(id)) return NoSuchSession(id);
  for (int num_surveys = 0; num_surveys < kMaxSurveys; ++num_surveys) {
    const Findings findings = SurveyPeers(claim.session(), cancel);
    if (cancel.stop_requested()) return CallerCancelled();
    KVRELAY_ASSIGN_OR_RETURN(
        const ownership::Transition transition,
        claim.Handle(ownership::SurveyedForUse{findings.survey, NewFencingToken()}));
    switch (transition.send) {
      case Send::kDone:
        return absl::OkStatus();
      case Send::kTakeRequest: {
        absl::Status status = Take(arrival, claim, transition, cancel);
        if (absl::IsNotFound(status)) break;  // The session has moved on.
        ++(status.ok() ? num_taken_ : num_failed_);
        return status;
      }
      case Send::kSurvey:
        peers_.Refresh();
        break;
      case Send::kUnreadable:
        return findings.unreadable;
      case Send::kUnreachable:
        return OwnerUnreachable(id, findings.problems);
      case Send::kInDoubt:
        return TakeoverInDoubt(id);
      default:
        return NoSuchSession(id);
    }
  }
  return Error(absl::StatusCode::kAborted, "session ", id,
               " keeps moving between other workers; try again");
}

absl::Status Migrator::Take(Arrival arrival, SessionTable::Claim& claim,
                            const ownership::Transition& request, const std::stop_token& cancel) {
  const std::string& owner = request.peer;
  std::shared_ptr<grpc::Channel> channel = peers_.channels().ChannelTo(owner);
  if (!channel) return absl::NotFoundError("it has left");
  ClientStream<TakingTransport> transport(std::move(channel), PeerMethod("TakeSession"),
                                          peers_.channels().credentials());
  const absl::Status status =
      TakeSession(sessions_, claim, arrival, request, transport, stall_timeout_, cancel);
  if (status.ok()) LogDebug("took session ", claim.session().id, " over from ", owner);
  if (status.ok() || absl::IsNotFound(status) || absl::IsAborted(status) || RetryHintOf(status))
    return status;
  if (cancel.stop_requested()) return CallerCancelled();
  if (absl::IsDataLoss(status) && absl::StartsWith(status.message(), kKvFileIsDamaged))
    return Annotate(status, Cat("decode worker ", owner));
  // Any other failure is UNAVAILABLE, because a retry here or on another worker may succeed.
  const absl::Status failure =
      Error(absl::StatusCode::kUnavailable, "cannot take session ", claim.session().id,
            " over from its owner, decode worker ", owner, ": ", status.message());
  LogWarning(failure.message());
  return failure;
}

void Migrator::SettleAll(SessionKind kind, const std::stop_token& stop) {
  for (const OwnershipState state : {OwnershipState::kArriving, OwnershipState::kFenced}) {
    for (const SessionTable::Entry& entry : sessions_.table().InspectAll(state, kind)) {
      if (!entry.is_claimed && !stop.stop_requested()) Settle(*entry.session, stop);
    }
  }
}

void Migrator::Settle(const Session& ours, const std::stop_token& stop) {
  const ownership::Event surveyed =
      ownership::SurveyedForSettling{SurveyPeers(ours, stop).survey, ours.ownership};
  // Waiting for the claim is worth it only if there is something to write.
  if (ownership::Step({ours.ownership}, surveyed).write == ownership::Write::kNone) return;
  absl::StatusOr<SessionTable::Claim> claim = sessions_.table().AcquireLocal(ours.key(), stop);
  if (!claim.ok()) return;
  const absl::Status status = claim->Handle(surveyed).status();
  if (!status.ok()) LogWarning("cannot settle session ", ours.id, ": ", status.message());
}

std::optional<absl::Status> Migrator::DropUnusable(const SessionKey& key,
                                                   const std::stop_token& cancel) {
  absl::StatusOr<SessionTable::Claim> claim = sessions_.table().AcquireLocal(key, cancel);
  if (!claim.ok()) return std::nullopt;
  absl::StatusOr<ownership::Transition> transition = claim->Handle(ownership::ForceRemove());
  if (transition.ok() && transition->send == ownership::Send::kSurvey) {
    transition =
        claim->Handle(ownership::SurveyedForRemoval{SurveyPeers(claim->session(), cancel).survey});
  }
  if (transition.ok() && transition->send == ownership::Send::kRefusal) return std::nullopt;
  return transition.status();
}

}  // namespace kvrelay
