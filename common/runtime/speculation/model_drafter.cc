#include "common/runtime/speculation/model_drafter.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "common/runtime/speculation/grammar_cursor.h"
#include "kernels/sampling_rules.h"

namespace kvrelay {
namespace {

// A draft's kind is the number of these steps that its probability under the draft model reaches,
// plus kFirstRival if it is not that model's own sample.
constexpr std::array kProbabilitySteps = {0.15F, 0.5F, 0.9F};
constexpr int kFirstRival = 4;
constexpr Acceptance::Rates kExpectedRates = {0.25F, 0.45F, 0.7F, 0.92F, 0.15F, 0.35F, 0.5F, 0.5F};
constexpr int kMemory = 200;
constexpr int kNumLikeliest = 3;

constexpr double kExpectedAgreement = 0.7;
constexpr double kAgreementRate = 0.03;
constexpr double kProbeShare = 0.01;
// Few answers reach max_tokens. An answer is expected to go on for as many tokens as it has so far,
// plus this many, and catching up with it must have paid off by then.
constexpr int kExpectedTokens = 16;
constexpr int kTimedTokens = 16;

int KindOf(float logprob, bool is_rival) {
  const auto is_reached = [&](float step) { return std::exp(logprob) >= step; };
  return static_cast<int>(std::ranges::count_if(kProbabilitySteps, is_reached)) +
         (is_rival ? kFirstRival : 0);
}

int ExpectedTokensOf(const DraftRequest& request) {
  const SamplingPoint& point = request.sample.point;
  const int num_generated = std::ssize(point.tokens) - point.num_prompt_tokens;
  return std::min(request.max_tokens_after, num_generated + kExpectedTokens);
}

void Smooth(double& mean, double latest) {
  mean = mean == 0 ? latest : std::lerp(mean, std::min(latest, 2 * mean), 0.1);
}

}  // namespace

ModelDrafter::ModelDrafter(Model& model, KvStore& store, int prefill_chunk, Duration idle_time)
    : model_(model),
      store_(store),
      prefill_chunk_(prefill_chunk),
      kv_(OptionsFor(store)),
      memory_(kv_, store, idle_time),
      sampler_(model.CreateSampler()),
      acceptance_(kExpectedRates, kMemory),
      agreement_(kExpectedAgreement),
      batch_(store.geometry().page_size) {
  WarmUp();
}

// Measures the draft model's speed. The first round only warms it up.
void ModelDrafter::WarmUp() {
  model_.CaptureGraphs(store_);
  const std::vector<Token> tokens(std::min(kTimedTokens, model_.info().max_context), 0);
  PageTable table = kv_.NewTable();
  if (table.Reserve(std::ssize(tokens)) != Grant::kOk) return;
  const auto time_of = [&](std::span<const Token> some) {
    const TimePoint start = Clock::now();
    batch_.Clear();
    batch_.Add(some, /*num_past=*/0, table.pages(), /*wants_logits=*/true);
    batch_.SetWindowPages(table.window().pages());
    model_.Forward(batch_, store_, [](int) {});
    return ToSeconds(Clock::now() - start) / static_cast<double>(some.size());
  };
  for (int round = 0; round < 2; ++round) {
    token_seconds_ = time_of(tokens);
    pass_seconds_ = time_of(std::span(tokens).first(1));
  }
}

void ModelDrafter::Learn(const DraftTarget& target) {
  Proposal& proposal = target.state->modelled;
  const std::span<const Token> followed = target.request->tokens().subspan(proposal.num_known);
  if (proposal.tree.size() > 0 && !followed.empty()) {
    const bool agrees = proposal.tree.nodes().front().token == followed.front();
    agreement_ = std::lerp(agreement_, agrees ? 1.0 : 0.0, kAgreementRate);
  }
  proposal.Renew(target.request->tokens(), acceptance_);
}

// Cuts the draft model's KV back to tokens that the sequence really has, short of its last token.
// Returns false if the draft model cannot run this sequence.
bool ModelDrafter::DropWrongGuesses(const DraftTarget& target) {
  const DraftRequest& request = *target.request;
  DraftState& state = *target.state;
  const std::span<const Token> past = request.tokens().first(request.tokens().size() - 1);
  if (std::ssize(request.tokens()) >= model_.info().max_context || request.window_capacity) {
    state.table.reset();
    return false;
  }
  const bool is_long = std::ssize(request.tokens()) > model_.info().original_context();
  if (std::exchange(state.has_long_factors, is_long) != is_long) state.table.reset();
  if (!state.table) {
    if (std::ranges::count(past, kNoToken) > 0) return false;
    state.table = kv_.Match(past, {request.tenant, is_long});
    state.tokens.assign(past.begin(), past.begin() + state.table->num_tokens());
    state.num_certain = state.tokens.size();
  }
  const size_t num_held = std::min<size_t>(state.table->num_tokens(), past.size());
  size_t& num_right = state.num_certain;
  while (num_right < num_held && state.tokens[num_right] == past[num_right]) ++num_right;
  state.tokens.resize(num_right);
  state.table->Truncate(static_cast<int>(num_right));
  state.table->Publish(state.tokens, request.tenant, {.has_long_factors = is_long});
  return true;
}

// Adds the sequence to the next pass, unless catching up with it would take over `max_seconds`.
void ModelDrafter::StartChain(const DraftTarget& target, double max_seconds) {
  const DraftRequest& request = *target.request;
  if (request.max_nodes <= 0 || !DropWrongGuesses(target)) return;
  std::vector<Token>& tokens = target.state->tokens;
  const std::span<const Token> missing = request.tokens().subspan(tokens.size());
  if (static_cast<double>(missing.size() - 1) * token_seconds_ > max_seconds) return;
  const int count = std::min<int>(missing.size(), 1 + num_spare_rows_);
  num_spare_rows_ -= count - 1;
  tokens.insert(tokens.end(), missing.begin(), missing.begin() + count);
  chains_.push_back({.request = &request, .state = target.state, .num_pending = count});
}

// Adds one more draft to each chain. `reach` is the sum of the chances of those drafts' parents.
ModelDrafter::Estimate ModelDrafter::Deeper(Estimate before, const StepCosts& costs, int num_chains,
                                            double reach) const {
  Estimate after = before;
  after.num_rows += num_chains;
  after.num_tokens += reach * agreement_ / before.num_plain_rows;
  after.time += costs.Ratio(after.num_rows, before.num_plain_rows) -
                costs.Ratio(before.num_rows, before.num_plain_rows) +
                std::max(pass_seconds_, token_seconds_ * num_chains) / costs.plain_seconds();
  return after;
}

// Returns the share of the time that drafting to the best depth would save.
double ModelDrafter::ExpectedSaving(const StepCosts& costs, int num_chains, int num_rows) const {
  Estimate best{num_rows, num_rows};
  double reach = num_chains;
  for (int depth = 0; depth < kMaxDraftTokens; ++depth, reach *= agreement_) {
    const Estimate next = Deeper(best, costs, num_chains, reach);
    if (next.rate() <= best.rate()) break;
    best = next;
  }
  return 1 - 1 / best.rate();
}

void ModelDrafter::Propose(std::span<const DraftTarget> targets, int num_rows,
                           const StepCosts* costs) {
  for (const DraftTarget& target : targets) Learn(target);
  Draft(targets, num_rows, costs);
  for (const DraftTarget& target : targets) {
    if (target.request->grammar) target.request->grammar->EndTrial();
  }
}

// Each chain is also a trial in its sequence's grammar, which is left for the caller to end.
void ModelDrafter::Draft(std::span<const DraftTarget> targets, int num_rows,
                         const StepCosts* costs) {
  if (targets.empty() || (costs && costs->plain_seconds() == 0)) return;
  chains_.clear();
  num_spare_rows_ = prefill_chunk_;
  if (!costs) return DraftAll(targets);
  const double saving = ExpectedSaving(*costs, std::ssize(targets), num_rows);
  if (saving <= 0) return Probe(targets, *costs);

  const double seconds_per_token = saving * costs->plain_seconds() / std::ssize(targets);
  for (const DraftTarget& target : targets) {
    StartChain(target, ExpectedTokensOf(*target.request) * seconds_per_token);
  }
  DraftWhileItPays(num_rows, *costs);
}

void ModelDrafter::DraftAll(std::span<const DraftTarget> targets) {
  for (const DraftTarget& target : targets) {
    StartChain(target, std::numeric_limits<double>::infinity());
  }
  while (!chains_.empty()) RunPass();
}

// Makes one draft for one sequence, once enough time has been saved up for that.
void ModelDrafter::Probe(std::span<const DraftTarget> targets, const StepCosts& costs) {
  probe_seconds_ += kProbeShare * costs.plain_seconds();
  if (probe_seconds_ < pass_seconds_ + kTimedTokens * token_seconds_) return;
  const TimePoint start = Clock::now();
  for (const DraftTarget& target : targets) {
    StartChain(target, probe_seconds_);
    if (chains_.empty()) continue;
    RunPass();
    break;
  }
  probe_seconds_ -= ToSeconds(Clock::now() - start);
}

void ModelDrafter::DraftWhileItPays(int num_rows, const StepCosts& costs) {
  Estimate estimate = Deeper({num_rows, num_rows}, costs, std::ssize(chains_), std::ssize(chains_));
  while (!chains_.empty()) {
    RunPass();
    double reach = 0;
    for (const Chain& chain : chains_) {
      reach += chain.state->modelled.tree.nodes()[chain.tip].chance;
    }
    const Estimate next = Deeper(estimate, costs, std::ssize(chains_), reach);
    if (next.rate() <= estimate.rate()) break;
    estimate = next;
  }
}

// Computes the pending tokens, and keeps only the chains that have grown and may grow again.
void ModelDrafter::RunPass() {
  const TimePoint start = Clock::now();
  std::erase_if(chains_, [&](const Chain& chain) {
    return chain.state->table->Reserve(chain.num_pending) != Grant::kOk;
  });
  batch_.Clear();
  samples_.clear();
  for (const Chain& chain : chains_) {
    const DraftState& state = *chain.state;
    batch_.Add(std::span(state.tokens).last(chain.num_pending),
               state.table->num_tokens() - chain.num_pending, state.table->pages(),
               chain.has_caught_up());
    batch_.SetWindowPages(state.table->window().pages());
    if (state.has_long_factors) batch_.UseLongFactors();
    if (!chain.has_caught_up()) continue;
    SampleRequest& sample = samples_.emplace_back(chain.request->sample);
    sample.row = std::ssize(samples_) - 1;
    sample.point.tokens = state.tokens;
    GrammarCursor* const grammar = chain.request->grammar;
    if (grammar && chain.depth > 0) sample.point.allowed = grammar->TrialMask();
    sample.num_logprobs = kNumLikeliest;
  }
  results_.resize(samples_.size());
  sampler_->Sample(model_.Forward(batch_, store_, [](int) {}), samples_, results_);

  size_t num_left = 0;
  for (size_t next = 0; Chain & chain : chains_) {
    if (!chain.has_caught_up()) continue;
    if (Extend(chain, samples_[next].point, results_[next])) chains_[num_left++] = chain;
    ++next;
  }
  chains_.resize(num_left);

  const double seconds = ToSeconds(Clock::now() - start);
  const auto num_rows = static_cast<double>(batch_.tokens().size());
  if (num_rows == 1) Smooth(pass_seconds_, seconds);
  if (num_rows >= kTimedTokens) Smooth(token_seconds_, seconds / num_rows);
}

bool ModelDrafter::Extend(Chain& chain, const SamplingPoint& point, const SampleResult& sampled) {
  if (!sampled.token) return false;
  DraftState& state = *chain.state;
  const std::optional<int> node = state.modelled.tree.Grow(
      chain.tip, *sampled.token, KindOf(sampled.logprobs->sampled.logprob, false), acceptance_);
  for (const auto [token, logprob] : sampled.logprobs->top) {
    if (!MaskAllows(point, token)) continue;
    state.modelled.tree.Grow(chain.tip, token, KindOf(logprob, true), acceptance_);
  }
  GrammarCursor* const grammar = chain.request->grammar;
  if (!node || (grammar && !grammar->Try(*sampled.token))) return false;
  chain.tip = *node;
  chain.num_pending = 1;
  state.tokens.push_back(*sampled.token);
  return ++chain.depth < chain.request->max_nodes &&
         std::ssize(state.tokens) < model_.info().max_context;
}

}  // namespace kvrelay
