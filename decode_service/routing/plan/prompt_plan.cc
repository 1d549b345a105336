#include "decode_service/routing/plan/prompt_plan.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvrelay {
namespace {

constexpr int kMaxRemoteStages = 4;
constexpr double kCallSeconds = 0.002;
// A worker does not cache KV that it was sent. An upload must therefore beat computing by enough to
// be worth repeating for every prompt with that prefix.
constexpr double kMinUploadSpeedUp = 4;

// A pipeline fills and drains for one step in each stage, so steps should be many. But a step
// reads all the weights, so it must not be tiny.
constexpr int kNumSteps = 16;
constexpr int kMinStepTokens = 32;
constexpr int kStepMultiple = 16;  // Whole pages are stored and sent fastest.
constexpr double kMinStepSeconds = 0.02;

void KeepBetter(PromptPlan candidate, std::optional<PromptPlan>& best) {
  const double gain = best ? best->seconds - candidate.seconds : 0;
  if (!best || gain >= std::max(kMinGainSeconds, kMinGainShare * best->seconds)) {
    best = std::move(candidate);
  }
}

// How a worker that runs the first layer gets the KV before the prompt's first position.
struct HistoryCost {
  bool is_uploaded = false;
  double seconds = 0;
};

HistoryCost CostOfHistory(const PromptToPlan& prompt, const WorkerOffer& offer) {
  const int num_missing = std::max(0, prompt.first_position - offer.num_cached_tokens);
  const double upload = num_missing * offer.wire_seconds_per_token;
  const double compute = num_missing * offer.seconds_per_token;
  const bool uploads =
      prompt.offers_history ||
      (prompt.may_upload && compute >= kMinUploadSpeedUp * upload + kMinGainSeconds);
  return {uploads, uploads ? upload : compute};
}

int FirstToCompute(const PromptToPlan& prompt, const WorkerOffer& offer) {
  return std::clamp(offer.num_cached_tokens, prompt.first_position, prompt.num_tokens);
}

// One worker computes every layer, and sends KV while it does.
PromptPlan PlanWhole(const PromptToPlan& prompt, std::span<const WorkerOffer> offers, int worker) {
  const WorkerOffer& offer = offers[worker];
  const HistoryCost history = CostOfHistory(prompt, offer);
  const double compute =
      (prompt.num_tokens - FirstToCompute(prompt, offer)) * offer.seconds_per_token;
  const double wire = (prompt.num_tokens - prompt.first_position) * offer.wire_seconds_per_token;
  return {
      .stages = {{worker, {}, history.is_uploaded}},
      .seconds = kCallSeconds + offer.queue_seconds + history.seconds + std::max(compute, wire)};
}

// A worker in a pipeline that is being planned.
struct PipelineMember {
  std::optional<int> worker;  // Absent for this worker.
  double ready_seconds = 0;
  double seconds_per_token = 0;  // For all layers.
  int num_layers = 0;
};

// Gives each layer to the member that would then be done soonest. The first member gets at least
// one, as it was chosen for its cache.
void DivideLayers(int num_layers, int num_tokens, std::vector<PipelineMember>& members) {
  members.front().num_layers = 1;
  for (int layer = 1; layer < num_layers; ++layer) {
    ++std::ranges::min_element(members, {}, [&](const PipelineMember& member) {
        return std::max(member.ready_seconds, members.front().ready_seconds) +
               num_tokens * member.seconds_per_token * (member.num_layers + 1) / num_layers;
      })->num_layers;
  }
  std::erase_if(members, [](const PipelineMember& member) { return member.num_layers == 0; });
}

int StepTokens(int num_tokens, double seconds_per_token) {
  const double wanted = std::max(
      {1.0 * num_tokens / kNumSteps, 1.0 * kMinStepTokens, kMinStepSeconds / seconds_per_token});
  return static_cast<int>(
      std::min<double>(num_tokens, std::round(wanted / kStepMultiple) * kStepMultiple));
}

// A stage ends when it has done all its work since its first step arrived, and no sooner than one
// step after the stage before it.
PromptPlan PlanPipeline(int num_layers, int num_tokens, std::vector<PipelineMember> members) {
  PromptPlan plan{.step_tokens = StepTokens(num_tokens, members.front().seconds_per_token)};
  DivideLayers(num_layers, num_tokens, members);
  double arrival = 0;
  int first_layer = 0;
  for (const PipelineMember& member : members) {
    const double token_seconds = member.seconds_per_token * member.num_layers / num_layers;
    const double step_seconds = plan.step_tokens * token_seconds + kCallSeconds;
    const double start = std::max(arrival, member.ready_seconds);
    arrival = start + step_seconds;
    plan.seconds = std::max(plan.seconds + step_seconds, start + num_tokens * token_seconds);
    const int end = first_layer + member.num_layers;
    const LayerRange layers{std::exchange(first_layer, end),
                            end == num_layers ? LayerRange::kPastLast : end};
    if (member.worker) plan.stages.push_back({*member.worker, layers});
  }
  return plan;
}

// Returns the best pipeline that starts with `leader` and ends with this worker.
std::optional<PromptPlan> PlanCut(const PromptToPlan& prompt, const WorkerOffer& here,
                                  std::span<const WorkerOffer> offers, int leader) {
  const int first = FirstToCompute(prompt, offers[leader]);
  if (first == prompt.num_tokens) return std::nullopt;
  const auto member_of = [&](int worker, double lead_seconds) {
    const WorkerOffer& offer = offers[worker];
    return PipelineMember{worker, kCallSeconds + offer.queue_seconds + lead_seconds,
                          std::max(offer.seconds_per_token, offer.wire_seconds_per_token)};
  };
  const HistoryCost history = CostOfHistory(prompt, offers[leader]);
  const double cached_seconds =
      (first - prompt.first_position) * offers[leader].wire_seconds_per_token;
  std::vector<PipelineMember> members = {member_of(leader, history.seconds + cached_seconds),
                                         {{}, here.queue_seconds, here.seconds_per_token}};
  std::vector<PipelineMember> others;
  for (int worker = 0; worker < std::ssize(offers); ++worker) {
    const WorkerOffer& offer = offers[worker];
    if (worker == leader || offer.role == WorkerOffer::kBusyPeer || !offer.has_equal_bits) continue;
    // A later stage cannot compute the history, since it has no residuals for it.
    if (first > 0 && !prompt.may_upload) continue;
    others.push_back(member_of(
        worker, std::max(0, first - offer.num_cached_tokens) * offer.wire_seconds_per_token));
  }
  std::ranges::stable_sort(others, {}, &PipelineMember::ready_seconds);
  others.resize(std::min<size_t>(others.size(), kMaxRemoteStages - 1));

  std::optional<PromptPlan> best =
      PlanPipeline(prompt.num_layers, prompt.num_tokens - first, members);
  for (const PipelineMember& other : others) {
    members.insert(members.end() - 1, other);
    KeepBetter(PlanPipeline(prompt.num_layers, prompt.num_tokens - first, members), best);
  }
  best->stages.front().offers_history = history.is_uploaded;
  return best;
}

// The candidates come in order of preference: a prefill worker, this one, a peer, and a pipeline.
PromptPlan PlanWithoutPull(const PromptToPlan& prompt, const WorkerOffer& here,
                           std::span<const WorkerOffer> offers) {
  std::optional<PromptPlan> best, leader;
  const auto consider = [&](WorkerOffer::Role role) {
    for (int worker = 0; worker < std::ssize(offers); ++worker) {
      const WorkerOffer& offer = offers[worker];
      if (offer.role != role || (role != WorkerOffer::kPrefill && !offer.has_equal_bits)) continue;
      const PromptPlan whole = PlanWhole(prompt, offers, worker);
      KeepBetter(whole, best);
      if (offer.has_equal_bits) KeepBetter(whole, leader);
    }
  };
  consider(WorkerOffer::kPrefill);
  const int num_wanted = prompt.num_tokens - prompt.first_position;
  KeepBetter({.seconds = here.queue_seconds + num_wanted * here.seconds_per_token}, best);
  consider(WorkerOffer::kIdlePeer);
  if (!leader) return *best;
  if (auto cut = PlanCut(prompt, here, offers, leader->stages.front().worker)) {
    KeepBetter(*std::move(cut), best);
  }
  return *best;
}

}  // namespace

PromptPlan PlanPrompt(const PromptToPlan& prompt, const WorkerOffer& here,
                      std::span<const WorkerOffer> offers) {
  std::optional<PromptPlan> best = PlanWithoutPull(prompt, here, offers);
  for (int worker = 0; worker < std::ssize(offers); ++worker) {
    const WorkerOffer& offer = offers[worker];
    PromptToPlan rest = prompt;
    rest.first_position = FirstToCompute(prompt, offer);
    const int num_pulled = rest.first_position - prompt.first_position;
    if (num_pulled == 0 || !offer.has_equal_bits) continue;
    PromptPlan plan;
    if (rest.first_position < prompt.num_tokens) plan = PlanWithoutPull(rest, here, offers);
    const int num_streams =
        std::clamp(num_pulled / prompt.min_stream_tokens, 1, prompt.max_streams);
    plan.pull = {worker, rest.first_position, num_streams};
    plan.seconds += kCallSeconds + num_pulled * offer.wire_seconds_per_token / num_streams;
    KeepBetter(std::move(plan), best);
  }
  return *best;
}

}  // namespace kvrelay
