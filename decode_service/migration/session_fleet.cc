#include "decode_service/migration/session_fleet.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "common/base/log.h"
#include "common/base/pause.h"
#include "common/base/random.h"
#include "common/transfer/grpc_stream.h"
#include "decode_service/grpc/session_proto.h"
#include "decode_service/migration/ask_peers.h"
#include "decode_service/migration/takeover.h"
#include "decode_service/sessions/state_dir.h"

namespace kvrelay {
namespace {

using Whereabouts = v1::LocateSessionResponse;

// A session that moves while the peers are asked may be missed, or gone when it is called for.
constexpr int kMaxRounds = 16;
constexpr std::chrono::seconds kSettlePeriod(2);

template <typename... Pieces>
absl::Status Unavailable(const Pieces&... pieces) {
  return Error(absl::StatusCode::kUnavailable, pieces...);
}

void AddTotals(const v1::SessionTotals& more, v1::SessionTotals& sum) {
  sum.set_pages(sum.pages() + more.pages());
  sum.set_shared_pages(sum.shared_pages() + more.shared_pages());
  sum.set_pool_bytes(sum.pool_bytes() + more.pool_bytes());
  sum.set_spilled_bytes(sum.spilled_bytes() + more.spilled_bytes());
}

bool IsReadable(const v1::Session& session) { return session.problem().empty(); }

bool HasReadable(const v1::ListSessionsResponse& listing) {
  return std::ranges::any_of(listing.sessions(), IsReadable);
}

}  // namespace

// What this worker and its peers know of one session.
struct SessionFleet::Survey {
  std::vector<Whereabouts> known;
  std::vector<std::string> problems;  // of the peers that did not answer
  std::vector<std::string> fenced_tickets;
  std::string holder;  // the peer that owns it, or will once it hears of the fence

  bool IsFenced(const std::string& ticket) const {
    return std::ranges::count(fenced_tickets, ticket) > 0;
  }

  int64_t LastEpoch() const {
    return known.empty() ? -1 : std::ranges::max(known, {}, &Whereabouts::epoch).epoch();
  }

  // Why there is no holder.
  absl::Status Absence(const std::string& id) const {
    for (const Whereabouts& each : known) {
      if (each.standing() == v1::STANDING_UNREADABLE)
        return Error(each.problem_code() == grpc::DATA_LOSS ? absl::StatusCode::kDataLoss
                                                            : absl::StatusCode::kFailedPrecondition,
                     each.problem());
    }
    if (!problems.empty()) return OwnerUnreachable(id, problems);
    if (known.empty()) return NoSuchSession(id);
    return Unavailable("the owner of session ", id,
                       " cannot be reached: it was being taken over, and one of the two workers is "
                       "not among --peers or has lost it");
  }
};

SessionFleet::SessionFleet(Sessions& sessions, const RoleContext& context,
                           std::vector<Address> peers)
    : sessions_(sessions),
      gate_(context.gate),
      stall_timeout_(context.options.stall_timeout),
      drain_time_(context.options.drain_timeout - context.options.drain_delay),
      has_peers_(!peers.empty()),
      boot_id_(RandomId()),
      peers_("decode worker", std::move(peers), context.credentials,
             context.options.resolve_period) {
  if (!has_peers_) return;
  sessions.table().set_fetch(std::bind_front(&SessionFleet::Fetch, this, Arrival::kOnRequest));
  settler_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); Pause(kSettlePeriod, stop)) {
      Absentees();
      SettleAll(stop);
    }
  });
}

SessionFleet::~SessionFleet() { sessions_.table().set_fetch(nullptr); }

std::vector<std::string> SessionFleet::Addresses() const {
  std::vector<std::string> addresses;
  for (const PeerSet::Member& member : peers_.members()) addresses.push_back(member.address);
  return addresses;
}

std::vector<std::string> SessionFleet::Absentees() {
  // The peers presumably keep their sessions as this worker does.
  if (!sessions_.is_durable()) return {};
  std::vector<std::string> problems = roster_.Update(Addresses(), Clock::now());
  for (std::string& each : problems)
    each = Cat("decode worker ", each, ": it has left --peers without handing its sessions over");
  return problems;
}

SessionFleet::Survey SessionFleet::Locate(const Session& ours, const std::stop_token& cancel) {
  v1::LocateSessionRequest request;
  *request.mutable_key() = ToProto(ours.key());
  const auto is_owner = [](const Whereabouts& whereabouts) {
    return whereabouts.standing() == v1::STANDING_OWNED;
  };
  std::vector<Answer<Whereabouts>> answers = Ask<Whereabouts>(
      peers_, Addresses(), {"LocateSession", stall_timeout_ / 2, cancel}, request, is_owner);
  answers.push_back({.response = WhereaboutsOf(ours)});

  Survey survey{.problems = Absentees()};
  for (Answer<Whereabouts>& answer : answers) {
    if (!answer.address.empty() && !answer.response.problem().empty())
      answer.response.set_problem(Cat(answer.response.problem(), " on worker ", answer.address));
    const v1::Standing standing = answer.response.standing();
    if (!answer.status.ok()) survey.problems.push_back(answer.Problem());
    if (standing != v1::STANDING_UNSPECIFIED) survey.known.push_back(answer.response);
    if (standing == v1::STANDING_FENCED) survey.fenced_tickets.push_back(answer.response.ticket());
  }
  for (const auto& [address, status, response] : answers) {
    if (is_owner(response) ||
        (response.standing() == v1::STANDING_ARRIVING && survey.IsFenced(response.ticket())))
      survey.holder = address;
  }
  return survey;
}

absl::Status SessionFleet::Adopt(const SessionKey& key, const std::stop_token& cancel) {
  KVRELAY_ASSIGN_OR_RETURN(Sessions::Claim claim, sessions_.table().AcquireHere(key, cancel));
  if (claim.session().standing == Standing::kOwned) return absl::OkStatus();
  return Fetch(Arrival::kFromDrain, claim, cancel);
}

absl::Status SessionFleet::Fetch(Arrival arrival, Sessions::Claim& claim,
                                 const std::stop_token& cancel) {
  const std::string id = claim.session().id;
  if (!IsSessionId(id)) return NoSuchSession(id);
  std::optional<int64_t> last_epoch;
  for (int round = 0; round < kMaxRounds; ++round) {
    const Session& ours = claim.session();
    const Survey survey = Locate(ours, cancel);
    if (cancel.stop_requested()) return CallerCancelled();
    if (ours.standing == Standing::kArriving && survey.IsFenced(ours.ticket))
      return Activate(claim);
    if (!survey.holder.empty()) {
      absl::Status status = Take(arrival, claim, survey, cancel);
      if (absl::IsNotFound(status)) continue;
      ++(status.ok() ? num_taken_ : num_failed_);
      return status;
    }
    if (std::ranges::count(survey.known, v1::STANDING_DELETED, &Whereabouts::standing) > 0)
      return NoSuchSession(id);
    if (std::exchange(last_epoch, survey.LastEpoch()) == survey.LastEpoch())
      return survey.Absence(id);
    peers_.Refresh();  // its owner may have only just joined
  }
  return Error(absl::StatusCode::kAborted, "session ", id,
               " keeps moving between other workers; try again");
}

absl::Status SessionFleet::Take(Arrival arrival, Sessions::Claim& claim, const Survey& survey,
                                const std::stop_token& cancel) {
  std::shared_ptr<grpc::Channel> channel = peers_.ChannelTo(survey.holder);
  if (!channel) return absl::NotFoundError("it has left");
  ClientStream<TakingTransport> transport(std::move(channel), PeerMethod("TakeSession"),
                                          peers_.credentials());
  const absl::Status status = TakeSession(sessions_, claim, arrival, survey.fenced_tickets,
                                          transport, stall_timeout_, cancel);
  if (status.ok()) LogDebug("took session ", claim.session().id, " over from ", survey.holder);
  if (status.ok() || absl::IsNotFound(status) || absl::IsAborted(status) || RetryHintOf(status))
    return status;
  if (cancel.stop_requested()) return CallerCancelled();
  if (absl::IsDataLoss(status) && absl::StartsWith(status.message(), kKvFileIsDamaged))
    return Annotate(status, Cat("decode worker ", survey.holder));
  // Through another worker, or through this one later, the caller may have more luck.
  const absl::Status failure =
      Unavailable("cannot take session ", claim.session().id,
                  " over from its owner, decode worker ", survey.holder, ": ", status.message());
  LogWarning(failure.message());
  return failure;
}

void SessionFleet::Settle(const SessionPtr& ours, const std::stop_token& stop) {
  const Survey survey = Locate(*ours, stop);
  const bool is_arriving = ours->standing == Standing::kArriving;
  const auto supersedes = [&](const Whereabouts& other) {
    const bool is_owner = other.standing() == v1::STANDING_OWNED;
    if (other.standing() == v1::STANDING_ARRIVING) return false;
    if (!is_arriving)
      return other.epoch() > ours->epoch || (is_owner && other.epoch() == ours->epoch);
    // An owner that no call holds has ended our takeover without a fence.
    return other.epoch() >= ours->epoch || (is_owner && !other.claimed());
  };
  const bool has_arrived = is_arriving && survey.IsFenced(ours->ticket);
  if (!has_arrived && std::ranges::none_of(survey.known, supersedes)) return;
  absl::StatusOr<Sessions::Claim> claim = sessions_.table().AcquireHere(ours->key(), stop);
  if (!claim.ok() || &claim->session() != ours.get()) return;
  const absl::Status status = has_arrived ? Activate(*claim) : claim->Remove();
  if (!status.ok()) LogWarning("cannot settle session ", ours->id, ": ", status.message());
}

void SessionFleet::SettleAll(const std::stop_token& stop) {
  for (const Standing standing : {Standing::kArriving, Standing::kFenced}) {
    for (const SessionTable::Entry& entry : sessions_.table().InspectAll(standing)) {
      if (!entry.is_claimed && !stop.stop_requested()) Settle(entry.session, stop);
    }
  }
}

std::optional<absl::Status> SessionFleet::DropUnusable(const SessionKey& key,
                                                       const std::stop_token& cancel) {
  absl::StatusOr<Sessions::Claim> claim = sessions_.table().AcquireHere(key, cancel);
  if (!claim.ok()) return std::nullopt;
  if (claim->session().standing == Standing::kUnreadable) return claim->Remove();
  if (claim->session().standing != Standing::kArriving) return std::nullopt;
  const Survey survey = Locate(claim->session(), cancel);
  if (!survey.problems.empty() || !survey.holder.empty()) return std::nullopt;
  return claim->Remove();
}

v1::ListOwnSessionsResponse SessionFleet::ListOwn(const v1::ListOwnSessionsRequest& request) const {
  const SessionTable& table = sessions_.table();
  const Tenant tenant = request.tenant();
  v1::ListOwnSessionsResponse response;
  response.set_boot_id(boot_id_);
  // First, since a reservation ends only once its session is in the table.
  response.set_reserved(reservations_.Has(tenant, request.name(), request.creation_key()));
  if (!request.name().empty() || request.creation_key().empty())
    *response.mutable_listing() = Describe(sessions_, table.List(tenant, request.name()));
  for (const auto& [index, id] : table.ListMade(tenant, request.creation_key()))
    (*response.mutable_made())[index] = id;
  return response;
}

v1::ListSessionsResponse SessionFleet::ListOnce(Tenant tenant, const std::string& name,
                                                const std::stop_token& cancel) {
  using Listing = v1::ListOwnSessionsResponse;
  v1::ListOwnSessionsRequest request;
  request.set_tenant(tenant);
  request.set_name(name);
  std::vector<Answer<Listing>> answers = {{.response = ListOwn(request)}};
  const auto has_readable = [](const Listing& own) { return HasReadable(own.listing()); };
  if (name.empty() || !has_readable(answers[0].response)) {
    std::ranges::move(
        Ask<Listing>(peers_, Addresses(), {"ListOwnSessions", stall_timeout_ / 2, cancel}, request,
                     name.empty() ? nullptr : +has_readable),
        std::back_inserter(answers));
  }

  v1::ListSessionsResponse merged;
  v1::SessionTotals& totals = *merged.mutable_totals();
  for (const std::string& problem : Absentees()) merged.add_unreachable_workers(problem);
  std::set<std::string> workers;
  std::map<std::string, v1::Session> latest;  // one that is moving is on two workers
  for (const Answer<Listing>& answer : answers) {
    if (!answer.status.ok() && !absl::IsCancelled(answer.status))
      merged.add_unreachable_workers(answer.Problem());
    if (!workers.insert(answer.response.boot_id()).second) continue;
    AddTotals(answer.response.listing().totals(), totals);
    for (const v1::Session& session : answer.response.listing().sessions()) {
      if (v1::Session& kept = latest[session.id()]; session.epoch() >= kept.epoch()) kept = session;
    }
  }
  for (auto& [id, session] : latest) {
    totals.set_tokens(totals.tokens() + session.tokens());
    *merged.add_sessions() = std::move(session);
  }
  totals.set_sessions(merged.sessions_size());
  std::stable_sort(merged.mutable_sessions()->pointer_begin(),
                   merged.mutable_sessions()->pointer_end(),
                   [](const v1::Session* a, const v1::Session* b) {
                     return a->created_unix_ms() < b->created_unix_ms();
                   });
  // An unreadable session may share its name with a readable one, and clients take the first.
  if (!name.empty()) {
    std::stable_partition(merged.mutable_sessions()->pointer_begin(),
                          merged.mutable_sessions()->pointer_end(),
                          [](const v1::Session* session) { return IsReadable(*session); });
  }
  return merged;
}

absl::StatusOr<v1::ListSessionsResponse> SessionFleet::List(Tenant tenant, const std::string& name,
                                                            const std::stop_token& cancel) {
  v1::ListSessionsResponse listing = ListOnce(tenant, name, cancel);
  if (name.empty() || HasReadable(listing)) return listing;
  if (!has_peers_) {
    if (const StateDir* dir = sessions_.dir(); dir && listing.sessions().empty())
      KVRELAY_RETURN_IF_ERROR(dir->folder().CheckNotLeftBehind({.tenant = tenant}, name));
    return listing;
  }
  // The caller may be about to make a new session of that name, or to delete an unreadable one in
  // place of the one it means, so a miss must be certain. The first round can miss a peer that has
  // just joined, and a session that moved while it was asked for.
  peers_.Refresh();
  listing = ListOnce(tenant, name, cancel);
  if (cancel.stop_requested()) return CallerCancelled();
  if (HasReadable(listing) || listing.unreachable_workers().empty()) return listing;
  return OwnerUnreachable(Cat("\"", name, "\""), {listing.unreachable_workers().begin(),
                                                  listing.unreachable_workers().end()});
}

void SessionFleet::AddMetrics(MetricsPage& page) const {
  const SessionTable& table = sessions_.table();
  page.Gauge("sessions", "Sessions on this worker.", "standing",
             {{"owned", table.Count(Standing::kOwned)},
              {"arriving", table.Count(Standing::kArriving)},
              {"fenced", table.Count(Standing::kFenced)},
              {"unreadable", table.Count(Standing::kUnreadable)}});
  StateDir* const dir = sessions_.dir();
  page.Counter("state_dir_errors", "Reads and writes of the state directory that failed.",
               "operation",
               {{"read", dir ? dir->read_errors().count() : 0},
                {"write", dir ? dir->write_errors().count() : 0}});
  page.Counter("takeovers", "Sessions called for from a peer.", "outcome",
               {{"ok", num_taken_}, {"failed", num_failed_}});
}

}  // namespace kvrelay
