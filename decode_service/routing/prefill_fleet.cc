#include "decode_service/routing/prefill_fleet.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <tuple>
#include <utility>

#include "common/base/log.h"
#include "common/net/fan_out.h"
#include "common/net/state_proto.h"
#include "common/transfer/grpc_transport.h"

namespace kvrelay {
namespace {

// A worker that was silent for this long before it failed is not asked even as a last resort.
constexpr std::chrono::seconds kSlowSilence(2);

constexpr int kMaxSurveyedOfAKind = 8;
constexpr std::chrono::milliseconds kSurveyTimeout(250);
// A worker that fails a survey is not asked again for this long, so that not every prompt waits for
// it.
constexpr std::chrono::seconds kSurveyPause(5);
// The speed that a link is taken to have until it has been measured.
constexpr double kAssumedBytesPerSecond = 1e9;

std::string InspectMethod() {
  return Cat("/", v1::PrefillService::service_full_name(), "/Inspect");
}

absl::Status ExplainFailure(const absl::Status& status) {
  if (absl::IsUnimplemented(status)) {
    return Error(status.code(), "that address serves gRPC, but no prefill worker; check --prefill");
  }
  return status.message().empty() ? Error(status.code(), status.ToString()) : status;
}

// The same tokens have other KV under the other LongRoPE factors, so they get other hashes.
PrefixHashes HashesOf(const KvImport& import) {
  return {import.tokens, import.provenance.has_long_factors ? ~import.tenant : import.tenant};
}

}  // namespace

std::string PrefillFleet::Record::name() const {
  return Cat(is_peer ? "decode worker " : "prefill worker ", address);
}

PrefillFleet::PrefillFleet(std::vector<Address> prefill_workers, std::vector<Address> peers,
                           ReceiverOptions options, TransportWrapper wrap,
                           const RoleContext& context)
    : options_(std::move(options)),
      wrap_(std::move(wrap)),
      engine_(context.engine),
      boot_id_(context.boot_id),
      prefill_workers_("prefill worker", std::move(prefill_workers), context.credentials,
                       context.options.resolve_period),
      // These channels are apart from those of the sessions, whose calls must not queue behind KV.
      peers_(/*kind=*/"", std::move(peers), context.credentials, context.options.resolve_period) {}

Fingerprint PrefillFleet::FingerprintOf(const KvImport& import) const {
  return FingerprintOfKv(engine_.model_info(), {import.provenance.has_long_factors});
}

// Health comes first, then the tokens that a worker would compute, then affinity.
std::vector<PrefillFleet::Ranked> PrefillFleet::Rank(bool are_peers, const KvImport& import) {
  const PrefixHashes prompt = HashesOf(import);
  const TimePoint now = Clock::now();
  std::map<std::string, Member> present;
  std::multimap<std::tuple<bool, bool, PeerSet::Link, double, uint64_t>, Ranked> order;
  for (PeerSet::Member& state : SetOf(are_peers).members()) {
    Member& member = present[state.address] = records_[are_peers][state.address];
    if (!member) member = std::make_shared<Record>(Record{state.address, are_peers});
    const double num_tokens = 1.0 * *member->booked / engine_.limits().num_layers +
                              member->estimate.TokensOfOthers(now) -
                              member->estimate.CountCached(prompt);
    const std::tuple key(state.link == PeerSet::Link::kFailed, !state.failure.ok(), state.link,
                         num_tokens, ~prompt.AffinityTo(state.address));
    order.emplace(key, Ranked{member, std::move(state)});
  }
  records_[are_peers] = std::move(present);
  std::vector<Ranked> ranked;
  for (auto& [key, each] : order) ranked.push_back(std::move(each));
  return ranked;
}

PrefillFleet::Member PrefillFleet::Choose(const KvImport& import, std::span<const Member> tried) {
  const std::lock_guard lock(mutex_);
  for (const auto& [member, state] : Rank(/*are_peers=*/false, import)) {
    // A worker that is set aside may be back, and asking costs little if it fails quickly.
    const bool is_worth_asking = state.failure.ok() || (tried.empty() && !state.fails_slowly);
    if (is_worth_asking && std::ranges::count(tried, member) == 0) return member;
  }
  return nullptr;
}

PrefillFleet::Survey PrefillFleet::Inspect(const KvImport& import) {
  FanOut call{{}, peers_.credentials(), InspectMethod(), kSurveyTimeout, import.stop};
  std::vector<Member> chosen, asked;
  std::unique_lock lock(mutex_);
  for (const bool are_peers : {false, true}) {
    const size_t max_asked = asked.size() + kMaxSurveyedOfAKind;
    for (const auto& [member, state] : Rank(are_peers, import)) {
      const bool is_up = state.failure.ok() && state.link != PeerSet::Link::kFailed;
      if (!is_up || asked.size() == max_asked) continue;
      chosen.push_back(member);
      if (Clock::now() < member->next_survey) continue;
      asked.push_back(member);
      call.channels.push_back(SetOf(are_peers).ChannelTo(member->address));
    }
  }
  lock.unlock();

  v1::InspectRequest request;
  *request.mutable_fingerprint() = ToProto(FingerprintOf(import));
  request.mutable_tokens()->Add(import.tokens.begin(), import.tokens.end());
  request.set_tenant(import.tenant);
  const std::vector<Report> replies = CallAll<Report>(call, request);
  if (import.stop.stop_requested()) return {};

  lock.lock();
  for (size_t i = 0; i < asked.size(); ++i)
    NoteAnswer(*asked[i], replies[i].status, replies[i].response);
  Survey survey;
  for (const Member& member : chosen) {
    if (!member->answer || request.tokens_size() > member->answer->max_tokens()) continue;
    const bool is_fresh =
        Clock::now() >= member->next_survey && std::ranges::count(asked, member) > 0;
    if (!is_fresh && member->is_peer) continue;
    survey.members.push_back(member);
    WorkerOffer& offer = survey.offers.emplace_back(OfferOf(*member, *member->answer));
    if (is_fresh) continue;
    // Its answer may be stuck behind KV on a full link, so it is judged by what is known of it.
    offer.queue_seconds = member->estimate.TokensOfOthers(Clock::now()) * offer.seconds_per_token;
    offer.num_cached_tokens = member->estimate.CountCached(HashesOf(import));
    offer.has_equal_bits = false;
  }
  return survey;
}

std::vector<PrefillFleet::Report> PrefillFleet::InspectAll(Duration timeout) {
  std::vector<PeerSet::Member> members = prefill_workers_.members();
  const size_t num_prefill_workers = members.size();
  std::ranges::move(peers_.members(), std::back_inserter(members));
  FanOut call{{}, peers_.credentials(), InspectMethod(), timeout};
  for (size_t i = 0; i < members.size(); ++i) {
    call.channels.push_back(SetOf(i >= num_prefill_workers).ChannelTo(members[i].address));
  }
  v1::InspectRequest request;
  *request.mutable_fingerprint() = ToProto(FingerprintOfKv(engine_.model_info(), {false}));
  std::vector<Report> reports = CallAll<Report>(call, request);
  for (size_t i = 0; i < members.size(); ++i) {
    Report& report = reports[i];
    report.address = members[i].address;
    report.is_peer = i >= num_prefill_workers;
    report.failure = members[i].failure;
    if (report.is_peer && absl::IsUnimplemented(report.status)) {
      report.status = absl::UnimplementedError("it has no --peers");
    } else if (!report.status.ok()) {
      report.status = ExplainFailure(report.status);
    }
  }
  for (const bool are_peers : {false, true}) {
    for (const Address& name : SetOf(are_peers).empty_names()) {
      reports.push_back({.status = absl::NotFoundError("this name has no address"),
                         .address = name.ToString(),
                         .is_peer = are_peers});
    }
  }
  return reports;
}

void PrefillFleet::NoteAnswer(Record& record, const absl::Status& status,
                              const v1::InspectResponse& response) const {
  const double speed = response.seconds_per_token();
  if (!status.ok() || !std::isnormal(speed) || speed < 0) {
    record.next_survey = Clock::now() + kSurveyPause;
    if (!absl::IsDeadlineExceeded(status)) record.answer.reset();
  } else if (record.is_peer && response.boot_id() == boot_id_) {
    record.next_survey = TimePoint::max();  // --peers includes this worker.
  } else {
    record.answer = response;
  }
}

WorkerOffer PrefillFleet::OfferOf(const Record& record, const v1::InspectResponse& response) const {
  const KvGeometry& geometry = engine_.geometry();
  const DType wire_dtype = options_.wire_dtype.value_or(geometry.dtype);
  const WorkerOffer::Role peer_role =
      response.idle() ? WorkerOffer::kIdlePeer : WorkerOffer::kBusyPeer;
  return {
      .queue_seconds = static_cast<double>(response.queued_tokens()) * response.seconds_per_token(),
      .seconds_per_token = response.seconds_per_token(),
      .role = record.is_peer ? peer_role : WorkerOffer::kPrefill,
      .num_cached_tokens = std::max(0, response.cached_tokens()),
      .wire_seconds_per_token =
          record.estimate.WireSecondsPerToken(Clock::now())
              .value_or(static_cast<double>(geometry.TokenBytes()) / kAssumedBytesPerSecond),
      .has_equal_bits = response.numerics_id() == options_.numerics_id &&
                        geometry.TokenBytes(wire_dtype) >= geometry.TokenBytes()};
}

int PrefillFleet::NoteAssigned(const Member& member, const KvImport& import, bool will_cache) {
  const PrefixHashes prompt = HashesOf(import);
  const std::lock_guard lock(mutex_);
  const int num_cached = member->estimate.CountCached(prompt);
  if (will_cache) member->estimate.NoteCached(prompt);
  return num_cached;
}

ImportResult PrefillFleet::Fetch(const Member& member, const KvImport& import,
                                 const HandoffPart& part, int lane) {
  PeerSet& set = SetOf(member->is_peer);
  const std::shared_ptr<grpc::Channel> channel = set.ChannelTo(member->address, lane);
  if (!channel) return {Error(absl::StatusCode::kUnavailable, member->name(), " has left")};
  const TimePoint start = Clock::now();
  std::unique_ptr<ReceivingTransport> transport =
      CallOverGrpc(channel, set.credentials(), import.traceparent);
  if (wrap_) transport = wrap_(std::move(transport));
  ReceiveResult received = ReceiveKv(import, part, FingerprintOf(import), *transport, options_);
  const Duration elapsed = Clock::now() - start;

  absl::Status& status = received.import.status;
  if (status.ok()) {
    set.NoteSuccess(member->address);
  } else if (!part.stop.stop_requested()) {
    status = Annotate(ExplainFailure(status), member->name());
    // A prompt that exceeds the worker's limits is no reason to avoid the worker.
    if (!absl::IsInvalidArgument(status)) {
      set.SetAside(
          member->address, status,
          absl::IsDeadlineExceeded(status) || (received.boot_id.empty() && elapsed > kSlowSilence));
    }
  }
  const std::lock_guard lock(mutex_);
  Learn(*member, received, elapsed);
  return received.import;
}

void PrefillFleet::Learn(Record& record, const ReceiveResult& result, Duration elapsed) {
  if (const ImportResult& import = result.import; import.status.ok() && import.num_tokens > 0) {
    const double num_ours = 1.0 * *record.booked / engine_.limits().num_layers;
    record.estimate.NoteLoad(static_cast<double>(result.num_queued_tokens) - num_ours,
                             result.seconds_per_token, Clock::now());
    // The bytes that moved, as tokens with all their layers.
    const int64_t num_moved =
        (import.size_bytes + import.uploaded_bytes) / engine_.geometry().TokenBytes();
    record.estimate.NoteTransfer(static_cast<int>(num_moved),
                                 std::max(elapsed - import.remote_queue, Duration()),
                                 import.remote_compute, Clock::now());
  }
  if (result.boot_id.empty() || result.boot_id == record.boot_id) return;
  LogInfo(record.name(), record.boot_id.empty() ? " is in use" : " has restarted", ", boot id ",
          result.boot_id);
  if (!std::exchange(record.boot_id, result.boot_id).empty()) record.estimate.ForgetPrefixes();
  if (result.numerics_id != options_.numerics_id) {
    LogWarning(record.name(), " computes as ", result.numerics_id, " and this worker as ",
               options_.numerics_id,
               ", so an answer may differ from the one that this worker gives alone, and its KV is "
               "not cached here");
  }
}

}  // namespace kvrelay
