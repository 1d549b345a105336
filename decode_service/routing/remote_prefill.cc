#include "decode_service/routing/remote_prefill.h"

#include <algorithm>
#include <utility>

#include "common/base/log.h"
#include "common/base/units.h"
#include "common/transfer/joint_handoff.h"

namespace kvrelay {
namespace {

constexpr int kMaxAttempts = 3;

// One stream keeps two cores busy at each end, and another is worth its set-up only for many bytes.
constexpr int kMaxStreams = 4;
constexpr int kCoresPerStream = 2;
constexpr int64_t kMinStreamBytes = 64 << 20;

}  // namespace

Flag WireDTypeFlag(std::optional<DType>& target) {
  const auto parse = [](const std::string& text) -> absl::StatusOr<std::optional<DType>> {
    const std::optional<DType> dtype = ParseDType(text);
    if (text == "auto" || (dtype && dtype != DType::kF32)) return dtype;
    return InvalidArgument("\"", text, "\" is not one of auto, f16, bf16, int8, fp8");
  };
  return ParsedFlag("wire-dtype", "auto|f16|bf16|int8|fp8", target, parse,
                    "A smaller, lossy type for KV in flight (default auto: the smaller cache's)");
}

RemotePrefill::RemotePrefill(const RemotePrefillOptions& options, std::vector<Address> peers,
                             const RoleContext& context)
    : options_(options),
      engine_(context.engine),
      max_streams_(
          std::clamp(context.options.resources.num_cpus / kCoresPerStream, 1, kMaxStreams)),
      fleet_(options.workers, std::move(peers),
             {.stall_timeout = context.options.stall_timeout,
              .queue_timeout = options.queue_timeout,
              .wire_dtype = options.wire_dtype,
              .communicators = context.communicators,
              .numerics_id = context.numerics_id,
              .hidden_size = context.engine.model_info().hidden_size},
             options.wrap, context),
      // The scheduler keeps as many hand-offs again in reserve for tenants that have none.
      transfers_(2 * context.options.engine.budget.max_batch, context.options.engine.max_requests) {
  if (!options.workers.empty()) KeepFreedReadBuffers();
}

RemotePrefill::~RemotePrefill() = default;

void RemotePrefill::Fetch(KvImport import, Done done) {
  const auto finish = std::make_shared<Done>(std::move(done));
  const bool is_running = transfers_.Submit(
      [this, import = std::move(import), finish]() mutable { Transfer(import, *finish); });
  if (!is_running) (*finish)({absl::ResourceExhaustedError("no thread is free for a hand-off")});
}

WorkerOffer RemotePrefill::OwnOffer() const {
  const EngineStats stats = engine_.stats();
  // Any other request is a stream, or will soon be one.
  const double speed =
      stats.num_running > 1 ? stats.paced_seconds_per_token : stats.seconds_per_token;
  const double num_queued =
      stats.num_local_tokens + 1.0 * *booked_here_ / engine_.limits().num_layers;
  // The time that a token takes here is also lost to every stream, so it is charged for that too.
  return {num_queued * speed, speed + stats.num_decoding * stats.seconds_per_token};
}

std::optional<RemotePrefill::Route> RemotePrefill::PlanRoute(const KvImport& import) {
  const bool has_prefill_workers = !options_.workers.empty();
  if (has_prefill_workers && options_.min_tokens == 0) return PlainRoute(import, {});

  const int num_tokens = std::ssize(import.tokens), num_layers = engine_.limits().num_layers;
  // A prompt that is this quick here cannot gain enough from a peer, so it does not wait for any.
  const WorkerOffer here = OwnOffer();
  const bool is_quick =
      here.queue_seconds + (num_tokens - import.first_position) * here.seconds_per_token <
      options_.min_survey_seconds;
  PrefillFleet::Survey survey;
  if (has_prefill_workers || !is_quick) survey = fleet_.Inspect(import);
  // Only a hand-off can tell what is wrong with prefill workers that do not answer.
  if (has_prefill_workers && (survey.members.empty() || survey.members.front()->is_peer)) {
    if (auto route = PlainRoute(import, {}); route || survey.members.empty()) return route;
  }

  const std::lock_guard lock(planning_);
  for (size_t i = 0; i < survey.offers.size(); ++i) {
    WorkerOffer& offer = survey.offers[i];
    offer.queue_seconds = std::max(
        offer.queue_seconds, offer.seconds_per_token * *survey.members[i]->booked / num_layers);
    // KV that does not follow from its tokens is in nobody's cache, and has no stages.
    // Nor can a prompt be put together from parts in every model, or if window pages are skipped.
    if (!import.provenance.is_derived() || !engine_.model_info().can_share_prompts ||
        import.skips_window_pages()) {
      offer.has_equal_bits = false;
    }
  }
  const PromptToPlan prompt{.first_position = import.first_position,
                            .num_tokens = num_tokens,
                            .num_layers = num_layers,
                            .may_upload = options_.uploads_history,
                            .offers_history = import.offers_history,
                            .max_streams = max_streams_,
                            .min_stream_tokens = static_cast<int>(
                                CeilDiv(kMinStreamBytes, engine_.geometry().TokenBytes()))};
  return Book(import, options_.plan(prompt, OwnOffer(), survey.offers), std::move(survey.members),
              survey.offers);
}

std::optional<RemotePrefill::Route> RemotePrefill::PlainRoute(const KvImport& import,
                                                              std::span<const Member> tried) {
  const std::lock_guard lock(planning_);
  Member member = fleet_.Choose(import, tried);
  if (!member) return std::nullopt;
  return Book(import, {.stages = {{.offers_history = import.offers_history}}}, {std::move(member)},
              {});
}

// `offers` is empty if the workers were not surveyed.
RemotePrefill::Route RemotePrefill::Book(const KvImport& import, PromptPlan plan,
                                         std::vector<Member> members,
                                         std::span<const WorkerOffer> offers) {
  const int num_layers = engine_.limits().num_layers;
  Route route{std::move(plan), std::move(members)};
  SlotRange computed{route.plan.pull ? route.plan.pull->end : import.first_position,
                     static_cast<int>(import.tokens.size())};
  int num_left = num_layers;
  for (const auto& [worker, layers, offers_history] : route.plan.stages) {
    if (layers.has_first()) {
      const bool will_cache = layers.is_all() && !offers_history;
      const int num_guessed = fleet_.NoteAssigned(route.members[worker], import, will_cache);
      const int num_cached = offers.empty() ? num_guessed : offers[worker].num_cached_tokens;
      computed.begin = std::clamp(num_cached, computed.begin, computed.end);
    }
    const int count = std::min(layers.end, num_layers) - layers.begin;
    route.bookings.push_back(
        std::make_unique<Booking>(route.members[worker]->booked, computed, count));
    num_left -= count;
  }
  route.bookings.push_back(std::make_unique<Booking>(booked_here_, computed, num_left));
  return route;
}

void RemotePrefill::Transfer(KvImport& import, Done& done) {
  const int num_wanted = std::ssize(import.tokens) - import.first_position;
  const RequestLabel label{import.request_id, import.traceparent};
  // A route lives until `done` has returned, as only then does the engine count what is left to it.
  std::optional<Route> route = PlanRoute(import);
  if (route && !route->plan.pull && route->plan.stages.empty()) {
    ++num_kept_here_;
    return done({.is_declined = true});
  }

  ++num_handoffs_;
  ImportResult total{route ? absl::OkStatus() : NoWorkerToAsk()};
  std::vector<Member> tried;
  for (int num_attempts = 1; route; ++num_attempts) {
    Follow(*route, import, total, tried);
    if (total.status.ok() || import.stop.stop_requested()) return done(total);
    // The next worker needs the KV that has arrived, and may be unable to compute it from tokens.
    const bool needs_history = import.provenance.num_derived < import.first_position;
    import.offers_history |= options_.uploads_history && needs_history;
    // The failed hand-off may have overwritten part of a hybrid's state.
    if (engine_.model_info().is_hybrid()) import.offers_history = false;
    if (num_attempts == kMaxAttempts || total.num_tokens == num_wanted ||
        (needs_history && !import.offers_history)) {
      break;
    }
    route.reset();
    route = PlainRoute(import, tried);
    if (!route) break;
    ++num_retries_;
    LogRequest(LogLevel::kWarning, label,
               Cat("asked ", route->members.front()->address,
                   " for the rest of a hand-off that failed: ", total.status.message()));
  }
  LogRequest(LogLevel::kWarning, label,
             Cat("computing ", num_wanted - total.num_tokens, " of ", num_wanted,
                 " tokens here, as the hand-off failed: ", total.status.message()));
  done(total);
}

void RemotePrefill::Follow(const Route& route, KvImport& import, ImportResult& total,
                           std::vector<Member>& tried) {
  std::mutex mutex;  // Guards `tried`.
  const auto fetcher = [&](int worker, Booking* booking, int lane) -> PartFetcher {
    return [&, member = route.members[worker], booking, lane](HandoffPart part) {
      if (booking) part.on_progress = std::bind_front(&Booking::NoteProgress, booking);
      ImportResult result = fleet_.Fetch(member, import, part, lane);
      const std::lock_guard lock(mutex);
      if (!result.status.ok() && !part.stop.stop_requested()) tried.push_back(member);
      return result;
    };
  };
  const auto add = [&](const ImportResult& part) {
    AddTraffic(part, total);
    total.status = part.status;
    total.num_tokens += part.num_tokens;
    total.remote_queue = part.remote_queue;
    total.remote_compute = part.remote_compute;
    import.first_position += part.num_tokens;
  };

  const PromptPlan& plan = route.plan;
  if (plan.pull) {
    ++num_pulls_;
    std::vector<PartFetcher> streams;
    for (int lane = 0; lane < plan.pull->num_streams; ++lane) {
      streams.push_back(fetcher(plan.pull->worker, nullptr, lane));
    }
    add(FetchInStreams(import, plan.pull->end, streams));
    if (!total.status.ok() || plan.stages.empty()) return;
  }
  std::vector<RemoteStage> stages;
  for (const auto& [worker, layers, offers_history] : plan.stages) {
    stages.push_back(
        {layers, offers_history, fetcher(worker, route.bookings[stages.size()].get(), 0)});
  }
  num_shared_ += !stages.front().layers.is_all();
  add(RunPipeline(import, stages, plan.step_tokens,
                  std::bind_front(&Booking::NoteProgress, route.bookings.back().get())));
}

absl::Status RemotePrefill::NoWorkerToAsk() const {
  const std::vector<PeerSet::Member> members = fleet_.prefill_workers();
  if (members.empty()) return absl::UnavailableError("--prefill names no worker at present");
  return Error(absl::StatusCode::kUnavailable, "every prefill worker is set aside; ",
               members[0].failure.message());
}

void RemotePrefill::AddMetrics(MetricsPage& page) const {
  const std::vector<PeerSet::Member> members = fleet_.prefill_workers();
  const int64_t num_up = std::ranges::count_if(members, [](const PeerSet::Member& member) {
    return member.failure.ok() && member.link == PeerSet::Link::kConnected;
  });
  page.Gauge("prefill_workers", "The workers behind --prefill.", "state",
             {{"up", num_up}, {"down", std::ssize(members) - num_up}});
  page.Counter("handoffs", "Hand-offs begun.", num_handoffs_);
  page.Counter("handoff_retries", "Broken hand-offs whose rest another worker was asked for.",
               num_retries_);
  page.Counter("local_prefills", "Prompts computed here because that was quicker.", num_kept_here_);
  page.Counter("shared_prefills", "Prompts whose layers were divided among workers.", num_shared_);
  page.Counter("prefix_pulls", "Cached prefixes fetched from another worker.", num_pulls_);
}

}  // namespace kvrelay
