#include "decode_service/routing/remote_prefill.h"

#include <algorithm>
#include <tuple>

#include "common/base/log.h"
#include "common/transfer/grpc_transport.h"

namespace kvrelay {

namespace {

constexpr size_t kMaxAttempts = 3;
// A prompt is computed here only if that is clearly quicker, because both estimates are rough.
constexpr double kMinSpeedUp = 2;
constexpr double kMinGainSeconds = 0.1;
// A worker that was silent for this long before it failed is not asked even as a last resort.
constexpr std::chrono::seconds kSlowSilence(2);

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

Flag WireDTypeFlag(std::optional<DType>& target) {
  const auto parse = [](const std::string& text) -> absl::StatusOr<std::optional<DType>> {
    const std::optional<DType> dtype = ParseDType(text);
    if (text == "auto" || (dtype && dtype != DType::kF32)) return dtype;
    return InvalidArgument("\"", text, "\" is not one of auto, f16, bf16, int8");
  };
  return ParsedFlag("wire-dtype", "auto|f16|bf16|int8", target, parse,
                    "A smaller, lossy type for KV in flight (default auto: the smaller cache's)");
}

RemotePrefill::RemotePrefill(const RemotePrefillOptions& options, const RoleContext& context)
    : options_(options),
      receiver_options_{.stall_timeout = context.options.stall_timeout,
                        .queue_timeout = options.queue_timeout,
                        .wire_dtype = options.wire_dtype,
                        .communicators = context.communicators,
                        .numerics_id = context.numerics_id},
      engine_(context.engine),
      workers_("prefill worker", options.workers, context.credentials,
               context.options.resolve_period),
      // The scheduler keeps as many hand-offs again in reserve for tenants that have none.
      transfers_(2 * context.options.engine.budget.max_batch, context.options.engine.max_requests) {
  if (!options.workers.empty()) KeepFreedReadBuffers();
}

RemotePrefill::~RemotePrefill() = default;

bool RemotePrefill::IsWorthFetching(const KvImport& import) {
  if (options_.min_tokens == 0) return true;
  const int num_tokens = std::ssize(import.tokens), num_wanted = num_tokens - import.first_position;
  // Computing the prompt here would also delay every sequence that is being decoded.
  const EngineStats here = engine_.stats();
  const double local =
      (here.num_local_tokens + num_wanted * (1.0 + here.num_decoding)) * here.seconds_per_token;
  const PrefixHashes prompt = HashesOf(import);
  const std::lock_guard lock(mutex_);
  const std::optional<Candidate> candidate = Choose(prompt, num_tokens, {});
  const double remote =
      candidate
          ? candidate->peer->estimate.SecondsToFetch(prompt, num_tokens, num_wanted, Clock::now())
                .value_or(0)
          : 0;
  if (remote < kMinSpeedUp * local + kMinGainSeconds) return true;
  ++num_kept_here_;
  return false;
}

void RemotePrefill::Fetch(KvImport import, Done done) {
  if (!IsWorthFetching(import)) return done({.is_declined = true});
  ++num_handoffs_;
  const auto finish = std::make_shared<Done>(std::move(done));
  const bool is_running = transfers_.Submit(
      [this, import = std::move(import), finish]() mutable { (*finish)(Transfer(import)); });
  if (!is_running) (*finish)({absl::ResourceExhaustedError("no thread is free for a hand-off")});
}

ImportResult RemotePrefill::Transfer(KvImport& import) {
  const int num_wanted = std::ssize(import.tokens) - import.first_position;
  const RequestLabel label{import.request_id, import.traceparent};
  ImportResult total;
  for (std::vector<std::string> tried; tried.size() < kMaxAttempts;) {
    const std::optional<ImportResult> part = HandOff(import, tried);
    if (!part) break;
    if (!total.status.ok()) {
      ++num_retries_;
      LogRequest(LogLevel::kWarning, label,
                 Cat("asked ", tried.back(),
                     " for the rest of a hand-off that failed: ", total.status.message()));
    }
    total = {part->status,
             total.num_tokens + part->num_tokens,
             total.size_bytes + part->size_bytes,
             total.uploaded_bytes + part->uploaded_bytes,
             total.has_other_numerics || (part->has_other_numerics && part->num_tokens > 0),
             part->remote_queue,
             part->remote_compute};
    if (total.status.ok() || import.stop.stop_requested()) return total;
    import.first_position += part->num_tokens;
    // The next worker needs the KV that has arrived, and may be unable to compute it from tokens.
    import.offers_history |=
        options_.uploads_history && import.provenance.num_derived < import.first_position;
    if (total.num_tokens == num_wanted ||
        (!import.offers_history && import.provenance.num_derived < import.first_position))
      break;
  }
  if (total.status.ok()) {
    const std::vector<PeerSet::Member> members = workers_.members();
    total.status = members.empty()
                       ? absl::UnavailableError("--prefill names no worker at present")
                       : Error(absl::StatusCode::kUnavailable,
                               "every prefill worker is set aside; ", members[0].failure.message());
  }
  LogRequest(LogLevel::kWarning, label,
             Cat("computing ", num_wanted - total.num_tokens, " of ", num_wanted,
                 " tokens here, as the hand-off failed: ", total.status.message()));
  return total;
}

std::optional<ImportResult> RemotePrefill::HandOff(const KvImport& import,
                                                   std::vector<std::string>& tried) {
  const PrefixHashes prompt = HashesOf(import);
  std::unique_lock lock(mutex_);
  const std::optional<Candidate> candidate = Choose(prompt, std::ssize(import.tokens), tried);
  const std::shared_ptr<grpc::Channel> channel =
      candidate ? workers_.ChannelTo(candidate->member.address) : nullptr;
  if (!channel) return std::nullopt;
  const int num_uncached = candidate->peer->estimate.NoteStart(prompt, std::ssize(import.tokens));
  lock.unlock();

  const std::string& address = tried.emplace_back(candidate->member.address);
  const TimePoint start = Clock::now();
  std::unique_ptr<ReceivingTransport> transport =
      CallOverGrpc(channel, workers_.credentials(), import.traceparent);
  if (options_.wrap) transport = options_.wrap(std::move(transport));
  const Fingerprint fingerprint =
      FingerprintOfKv(engine_.model_info(), {import.provenance.has_long_factors});
  ReceiveResult received = ReceiveKv(import, fingerprint, *transport, receiver_options_);
  const Duration elapsed = Clock::now() - start;

  absl::Status& status = received.import.status;
  if (status.ok()) {
    workers_.NoteSuccess(address);
  } else if (!import.stop.stop_requested()) {
    status = Annotate(ExplainFailure(status), Cat("prefill worker ", address));
    // A prompt that exceeds the worker's limits is no reason to avoid the worker.
    if (!absl::IsInvalidArgument(status))
      workers_.SetAside(
          address, status,
          absl::IsDeadlineExceeded(status) || (received.boot_id.empty() && elapsed > kSlowSilence));
  }
  lock.lock();
  candidate->peer->estimate.NoteEnd(num_uncached);
  Learn(*candidate, received, elapsed);
  lock.unlock();
  return received.import;
}

std::optional<RemotePrefill::Candidate> RemotePrefill::Choose(const PrefixHashes& prompt,
                                                              int num_tokens,
                                                              std::span<const std::string> tried) {
  std::map<std::string, std::shared_ptr<Peer>> present;
  std::vector<Candidate> candidates;
  for (PeerSet::Member& member : workers_.members()) {
    const auto known = peers_.find(member.address);
    const auto& peer = present[member.address] =
        known == peers_.end() ? std::make_shared<Peer>() : known->second;
    // A worker that is set aside may be back, and asking costs little if it fails quickly.
    const bool is_worth_asking = member.failure.ok() || (tried.empty() && !member.fails_slowly);
    if (is_worth_asking && std::ranges::count(tried, member.address) == 0)
      candidates.push_back({std::move(member), peer});
  }
  peers_ = std::move(present);
  if (candidates.empty()) return std::nullopt;
  // Health comes first, then load, then affinity.
  return *std::ranges::min_element(
      candidates, {}, [&, now = Clock::now()](const Candidate& candidate) {
        const PeerSet::Member& member = candidate.member;
        return std::tuple(member.link == PeerSet::Link::kFailed, !member.failure.ok(), member.link,
                          candidate.peer->estimate.TokensToCompute(prompt, num_tokens, now),
                          ~prompt.AffinityTo(member.address));
      });
}

void RemotePrefill::Learn(const Candidate& candidate, const ReceiveResult& result,
                          Duration elapsed) {
  Peer& peer = *candidate.peer;
  if (const ImportResult& import = result.import; import.status.ok() && import.num_tokens > 0) {
    const Duration transfer =
        std::max(elapsed - import.remote_queue - import.remote_compute, Duration());
    // A short hand-off's time is mostly round trips, which must not count as time per token.
    constexpr int kMinTimedTokens = 256;
    peer.estimate.NoteLoad(result.num_queued_tokens, result.seconds_per_token,
                           ToSeconds(transfer) / std::max(import.num_tokens, kMinTimedTokens),
                           Clock::now());
  }
  if (result.boot_id.empty() || result.boot_id == peer.boot_id) return;
  const std::string name = Cat("prefill worker ", candidate.member.address);
  LogInfo(name, peer.boot_id.empty() ? " is in use" : " has restarted", ", boot id ",
          result.boot_id);
  if (!std::exchange(peer.boot_id, result.boot_id).empty()) peer.estimate.ForgetPrefixes();
  if (result.numerics_id != receiver_options_.numerics_id) {
    LogWarning(name, " computes as ", result.numerics_id, " and this worker as ",
               receiver_options_.numerics_id,
               ", so an answer may differ from the one that this worker gives alone, and its KV is "
               "not cached here");
  }
}

void RemotePrefill::AddMetrics(MetricsPage& page) const {
  const std::vector<PeerSet::Member> members = workers_.members();
  const int64_t num_up = std::ranges::count_if(members, [](const PeerSet::Member& member) {
    return member.failure.ok() && member.link == PeerSet::Link::kConnected;
  });
  page.Gauge("prefill_workers", "The workers behind --prefill.", "state",
             {{"up", num_up}, {"down", std::ssize(members) - num_up}});
  page.Counter("handoffs", "Hand-offs begun.", num_handoffs_);
  page.Counter("handoff_retries", "Broken hand-offs whose rest another worker was asked for.",
               num_retries_);
  page.Counter("local_prefills", "Prompts computed here because that was quicker.", num_kept_here_);
}

}  // namespace kvrelay
