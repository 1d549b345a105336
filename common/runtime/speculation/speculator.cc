#include "common/runtime/speculation/speculator.h"

#include <algorithm>
#include <functional>

#include "common/runtime/speculation/grammar_cursor.h"
#include "common/runtime/speculation/look_up.h"

namespace kvrelay {
namespace {

// Both the chances and the costs are estimates, so a smaller gain is as likely a loss.
constexpr double kMinSpeedUp = 1.03;

// The cost of a row is known only once it has been tried. So one step in this many takes more
// drafts than seem to pay, up to a quarter of its rows, provided that they have some chance.
constexpr int kTrialPeriod = 50;
constexpr float kMinTrialChance = 0.15F;

// If look-up expects this many tokens, a draft model would have to be free to do better.
constexpr float kGoodYield = 1.5F;

float YieldOf(const Proposal& proposal) {
  float num_tokens = 0;
  for (const DraftTree::Node& node : proposal.tree.nodes()) num_tokens += node.chance;
  return num_tokens;
}

const DraftTree& BetterTree(const DraftState& state) {
  const bool is_modelled = state.modelled.num_known == state.looked_up.num_known &&
                           YieldOf(state.modelled) > YieldOf(state.looked_up);
  return (is_modelled ? state.modelled : state.looked_up).tree;
}

}  // namespace

Speculator::Speculator(std::unique_ptr<ModelDrafter> drafter, int max_batch, bool ignores_costs)
    : drafter_(std::move(drafter)),
      ignores_costs_(ignores_costs),
      costs_(max_batch + kMaxStepDrafts) {}

void Speculator::Propose(std::span<const DraftRequest> requests, int num_rows) {
  for_model_.clear();
  for (const DraftRequest& request : requests) {
    DraftState& state = states_[request.id];
    LookUpDrafts(request, state);
    if (drafter_ && YieldOf(state.looked_up) < kGoodYield) for_model_.push_back({&request, &state});
  }
  if (drafter_) drafter_->Propose(for_model_, num_rows, ignores_costs_ ? nullptr : &costs_);
}

std::span<const DraftTree> Speculator::Plan(std::span<const DraftRequest> requests, int num_rows) {
  Propose(requests, num_rows);
  trees_.resize(requests.size());
  offers_.clear();
  for (int i = 0; i < std::ssize(requests); ++i) {
    trees_[i] = BetterTree(state(requests[i].id)).Likeliest(requests[i].max_nodes);
    for (const DraftTree::Node& node : trees_[i].nodes()) offers_.emplace_back(node.chance, i);
  }
  std::ranges::sort(offers_, std::greater());
  offers_.resize(std::min<size_t>(offers_.size(), kMaxStepDrafts));
  if (!ignores_costs_) offers_.resize(WithTrial(CountWorthwhile(num_rows), num_rows));

  counts_.assign(requests.size(), 0);
  for (const auto& [chance, request] : offers_) ++counts_[request];
  for (size_t i = 0; i < trees_.size(); ++i) {
    trees_[i] = trees_[i].Likeliest(counts_[i]);
    // Asking the grammar takes time, so it sees only the drafts that would get a row.
    if (requests[i].grammar) trees_[i] = trees_[i].AllowedBy(*requests[i].grammar);
  }
  return trees_;
}

int Speculator::WithTrial(int count, int num_rows) {
  if (++num_steps_since_trial_ < kTrialPeriod) return count;
  const int end = std::min<int>(offers_.size(), count + std::max(1, (num_rows + count) / 4));
  for (; count < end && offers_[count].first >= kMinTrialChance; ++count) {
    num_steps_since_trial_ = 0;
  }
  num_steps_since_trial_ = std::min(num_steps_since_trial_, kTrialPeriod);
  return count;
}

int Speculator::CountWorthwhile(int num_rows) const {
  int best_count = 0;
  double best_rate = num_rows * kMinSpeedUp, num_tokens = num_rows, time = 1;
  for (int count = 1; count <= std::ssize(offers_); ++count) {
    num_tokens += offers_[count - 1].first;
    time *= costs_.Growth(num_rows + count);
    if (num_tokens / time <= best_rate) continue;
    best_rate = num_tokens / time;
    best_count = count;
  }
  return best_count;
}

}  // namespace kvrelay
