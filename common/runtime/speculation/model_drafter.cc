#include "common/runtime/speculation/model_drafter.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace kvrelay {
namespace {

// A draft's kind is how many of these its probability under the small model reaches, and
// kFirstRival more if it is not that model's own sample.
constexpr std::array kProbabilitySteps = {0.15F, 0.5F, 0.9F};
constexpr int kFirstRival = 4;
constexpr Acceptance::Rates kExpectedRates = {0.25F, 0.45F, 0.7F, 0.92F, 0.15F, 0.35F, 0.5F, 0.5F};
constexpr int kMemory = 200;
constexpr int kNumLikeliest = 3;

constexpr double kExpectedAgreement = 0.7;
constexpr double kAgreementRate = 0.03;
constexpr double kProbeShare = 0.01;
// Few answers use all the tokens that they may. One is taken to go on for as long as it has, and
// this many more, and catching up with it must pay by then.
constexpr int kExpectedTokens = 16;
constexpr int kTimedTokens = 16;

int KindOf(float logprob, bool is_rival) {
  const auto is_reached = [&](float step) { return std::exp(logprob) >= step; };
  return static_cast<int>(std::ranges::count_if(kProbabilitySteps, is_reached)) +
         (is_rival ? kFirstRival : 0);
}

int ExpectedTokensOf(const DraftRequest& request) {
  const SamplingPoint& point = request.draw.point;
  const int num_generated = std::ssize(point.tokens) - point.num_prompt_tokens;
  return std::min(request.num_to_come, num_generated + kExpectedTokens);
}

void Smooth(double& mean, double latest) {
  mean = mean == 0 ? latest : std::lerp(mean, std::min(latest, 2 * mean), 0.1);
}

}  // namespace

ModelDrafter::ModelDrafter(Model& model, KvStore& store, int prefill_chunk, Duration idle_time)
    : model_(model),
      store_(store),
      prefill_chunk_(prefill_chunk),
      pool_(store, idle_time),
      sampler_(model.CreateSampler()),
      acceptance_(kExpectedRates, kMemory),
      agreement_(kExpectedAgreement),
      batch_(store.geometry().page_size) {
  WarmUp();
}

// The second round's times are the ones that stay.
void ModelDrafter::WarmUp() {
  model_.Record(store_);
  const std::vector<Token> tokens(std::min(kTimedTokens, model_.info().max_context), 0);
  PageTable sequence = pool_.cache().Match({});
  std::vector<PageCopy> no_copies;
  if (sequence.Reserve(std::ssize(tokens), no_copies) != Grant::kOk) return;
  const auto time_of = [&](std::span<const Token> some) {
    const TimePoint start = Clock::now();
    batch_.Clear();
    batch_.Add(some, /*num_past=*/0, sequence.pages(), /*wants_logits=*/true);
    model_.Forward(batch_, store_, [](int) {});
    return ToSeconds(Clock::now() - start) / static_cast<double>(some.size());
  };
  for (int round = 0; round < 2; ++round) {
    token_seconds_ = time_of(tokens);
    pass_seconds_ = time_of(std::span(tokens).first(1));
  }
}

void ModelDrafter::Learn(const Sequence& track) {
  Proposal& proposal = track.drafts->modelled;
  const std::span<const Token> followed = proposal.TokensSince(track);
  if (proposal.tree.size() > 0 && !followed.empty()) {
    const bool agrees = proposal.tree.nodes().front().token == followed.front();
    agreement_ = std::lerp(agreement_, agrees ? 1.0 : 0.0, kAgreementRate);
  }
  proposal.Renew(track, acceptance_);
}

// Leaves the track's state with the KV that is right, of all tokens but the last at most. Returns
// false if the small model cannot read the track.
bool ModelDrafter::Resume(const Sequence& track) {
  DraftState& state = *track.drafts;
  const std::span<const Token> past = std::span(track.tokens).first(track.tokens.size() - 1);
  if (std::ssize(track.tokens) >= model_.info().max_context || track.window) {
    state.kv.reset();
    return false;
  }
  const bool is_long = std::ssize(track.tokens) > model_.info().original_context();
  if (std::exchange(state.has_long_factors, is_long) != is_long) state.kv.reset();
  const CacheScope scope(track.tenant, is_long);
  if (!state.kv) {
    if (!track.provenance.is_derived() && std::ranges::count(past, kNoToken) > 0) return false;
    state.kv = pool_.cache().Match(past, scope);
    state.tokens.assign(past.begin(), past.begin() + state.kv->num_tokens());
    state.num_certain = state.tokens.size();
  }
  const size_t num_held = std::min<size_t>(state.kv->num_tokens(), past.size());
  size_t& num_right = state.num_certain;
  while (num_right < num_held && state.tokens[num_right] == past[num_right]) ++num_right;
  state.tokens.resize(num_right);
  state.kv->Truncate(static_cast<int>(num_right));
  state.kv->Publish(state.tokens, scope);
  return true;
}

// Gives a track its place in the first pass, unless catching up would take over `max_seconds`.
void ModelDrafter::Enlist(const DraftRequest& request, double max_seconds) {
  const Sequence& track = *request.track;
  if (request.max_nodes <= 0 || !Resume(track)) return;
  std::vector<Token>& tokens = track.drafts->tokens;
  const std::span<const Token> missing = std::span(track.tokens).subspan(tokens.size());
  if (static_cast<double>(missing.size() - 1) * token_seconds_ > max_seconds) return;
  const int count = std::min<int>(missing.size(), 1 + num_spare_rows_);
  num_spare_rows_ -= count - 1;
  tokens.insert(tokens.end(), missing.begin(), missing.begin() + count);
  chains_.push_back({.request = &request, .num_pending = count});
}

// With one more draft in each chain. `reach` is the sum of the chances of their parents.
ModelDrafter::Balance ModelDrafter::Deeper(Balance before, const StepCosts& costs, int num_chains,
                                           double reach) const {
  Balance after = before;
  after.num_rows += num_chains;
  after.num_tokens += reach * agreement_ / before.num_plain_rows;
  after.time += costs.Ratio(after.num_rows, before.num_plain_rows) -
                costs.Ratio(before.num_rows, before.num_plain_rows) +
                std::max(pass_seconds_, token_seconds_ * num_chains) / costs.plain_seconds();
  return after;
}

// The share of the time that is saved at the best depth.
double ModelDrafter::ExpectedSaving(const StepCosts& costs, int num_chains, int num_rows) const {
  Balance best{num_rows, num_rows};
  double reach = num_chains;
  for (int depth = 0; depth < kMaxDraftTokens; ++depth, reach *= agreement_) {
    const Balance next = Deeper(best, costs, num_chains, reach);
    if (next.rate() <= best.rate()) break;
    best = next;
  }
  return 1 - 1 / best.rate();
}

void ModelDrafter::Propose(std::span<const DraftRequest> requests, int num_rows,
                           const StepCosts* costs) {
  for (const DraftRequest& request : requests) Learn(*request.track);
  if (requests.empty() || (costs && costs->plain_seconds() == 0)) return;
  chains_.clear();
  num_spare_rows_ = prefill_chunk_;
  if (!costs) return DraftAll(requests);
  const double saving = ExpectedSaving(*costs, std::ssize(requests), num_rows);
  if (saving <= 0) return Probe(requests, *costs);

  const double seconds_per_token = saving * costs->plain_seconds() / std::ssize(requests);
  for (const DraftRequest& request : requests) {
    Enlist(request, ExpectedTokensOf(request) * seconds_per_token);
  }
  DraftWhileItPays(num_rows, *costs);
}

void ModelDrafter::DraftAll(std::span<const DraftRequest> requests) {
  for (const DraftRequest& request : requests) {
    Enlist(request, std::numeric_limits<double>::infinity());
  }
  while (!chains_.empty()) RunPass();
}

// One draft for one track, when enough time has been saved up for it.
void ModelDrafter::Probe(std::span<const DraftRequest> requests, const StepCosts& costs) {
  probe_seconds_ += kProbeShare * costs.plain_seconds();
  if (probe_seconds_ < pass_seconds_ + kTimedTokens * token_seconds_) return;
  const TimePoint start = Clock::now();
  for (const DraftRequest& request : requests) {
    Enlist(request, probe_seconds_);
    if (chains_.empty()) continue;
    RunPass();
    break;
  }
  probe_seconds_ -= ToSeconds(Clock::now() - start);
}

void ModelDrafter::DraftWhileItPays(int num_rows, const StepCosts& costs) {
  Balance balance = Deeper({num_rows, num_rows}, costs, std::ssize(chains_), std::ssize(chains_));
  while (!chains_.empty()) {
    RunPass();
    double reach = 0;
    for (const Chain& chain : chains_)
      reach += chain.state().modelled.tree.nodes()[chain.tip].chance;
    const Balance next = Deeper(balance, costs, std::ssize(chains_), reach);
    if (next.rate() <= balance.rate()) break;
    balance = next;
  }
}

// Computes what is pending, and leaves only the chains that have grown and may grow again.
void ModelDrafter::RunPass() {
  const TimePoint start = Clock::now();
  std::vector<PageCopy> no_copies;  // only whole pages are shared
  std::erase_if(chains_, [&](const Chain& chain) {
    return chain.state().kv->Reserve(chain.num_pending, no_copies) != Grant::kOk;
  });
  batch_.Clear();
  draws_.clear();
  for (const Chain& chain : chains_) {
    const DraftState& state = chain.state();
    batch_.Add(std::span(state.tokens).last(chain.num_pending),
               state.kv->num_tokens() - chain.num_pending, state.kv->pages(),
               chain.has_caught_up());
    if (state.has_long_factors) batch_.UseLongFactors();
    if (!chain.has_caught_up()) continue;
    SampleRequest& draw = draws_.emplace_back(chain.request->draw);
    draw.row = std::ssize(draws_) - 1;
    draw.point.tokens = state.tokens;
    draw.num_logprobs = kNumLikeliest;
  }
  drawn_.resize(draws_.size());
  sampler_->Sample(model_.Forward(batch_, store_, [](int) {}), draws_, drawn_);

  size_t num_left = 0;
  for (size_t next = 0; Chain & chain : chains_) {
    if (chain.has_caught_up() && Extend(chain, drawn_[next++])) chains_[num_left++] = chain;
  }
  chains_.resize(num_left);

  const double seconds = ToSeconds(Clock::now() - start);
  const auto num_rows = static_cast<double>(batch_.tokens().size());
  if (num_rows == 1) Smooth(pass_seconds_, seconds);
  if (num_rows >= kTimedTokens) Smooth(token_seconds_, seconds / num_rows);
}

bool ModelDrafter::Extend(Chain& chain, const SampleResult& drawn) {
  if (!drawn.token) return false;
  DraftState& state = chain.state();
  const std::optional<int> node = state.modelled.tree.Grow(
      chain.tip, *drawn.token, KindOf(drawn.logprobs->sampled.logprob, false), acceptance_);
  for (const auto [token, logprob] : drawn.logprobs->top) {
    state.modelled.tree.Grow(chain.tip, token, KindOf(logprob, true), acceptance_);
  }
  if (!node) return false;
  chain.tip = *node;
  chain.num_pending = 1;
  state.tokens.push_back(*drawn.token);
  return ++chain.depth < chain.request->max_nodes &&
         std::ssize(state.tokens) < model_.info().max_context;
}

}  // namespace kvrelay
