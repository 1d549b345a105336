#pragma once

#include <cstdint>
#include <vector>

#include "common/engine/fair_order.h"
#include "common/engine/sequence.h"
#include "common/runtime/speculation/draft_tree.h"

namespace kvrelay {

// A sequence's part of a step: it runs its next `num_tokens` tokens.
struct Work {
  Sequence* sequence;
  int num_tokens;
  const DraftTree* drafts = nullptr;  // The scheduler adds these once the batch is planned.
};

// Divides a step's prompt tokens. Tenants on one level get equal shares. A tenant's prompts go one
// after another, so that each may find the prefix of the one before in the cache, except that short
// prompts have first call on half of the share. Not thread-safe.
class PromptBudget {
 public:
  explicit PromptBudget(int num_tokens) : num_tokens_(num_tokens) {}

  // Cuts the prompts in `work` down to the budget, or to `max_tokens` if that is less, and removes
  // those that get nothing. Each queue must have its `step.num_wanted_tokens`.
  void Divide(FairOrder::Queues& queues, int max_tokens, std::vector<Work>& work);

  // Whether a prompt may pass its tenant's longer ones. It must be short, the first of its call,
  // and as urgent as the tenant's first prompt.
  bool MayPass(const Sequence& sequence) const;

 private:
  void GrantToTenants(FairOrder::Queues& queues, int num_tokens);
  void SpendOnPrompts(std::vector<Work>& work);

  const int num_tokens_;
  int64_t num_grants_ = 0;
  std::vector<TenantQueue*> queues_;  // The tenants that have prompts in this step.
  std::vector<int> short_tokens_;     // What each element of the work gets for being short.
};

}  // namespace kvrelay
