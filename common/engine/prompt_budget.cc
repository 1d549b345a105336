#include "common/engine/prompt_budget.h"

#include <algorithm>
#include <tuple>

#include "common/base/units.h"

namespace kvrelay {

void PromptBudget::Divide(FairOrder::Queues& queues, int max_tokens, std::vector<Work>& work) {
  GrantToTenants(queues, std::min(num_tokens_, max_tokens));
  SpendOnPrompts(work);
  std::erase_if(work, [](const Work& each) { return each.num_tokens == 0; });
}

bool PromptBudget::MayPass(const Sequence& sequence) const {
  const int num_known = sequence.table ? sequence.num_slots() : sequence.num_base_slots;
  return sequence.place.in_call == 0 &&
         sequence.priority == sequence.place.queue->step.prompt_priority &&
         sequence.num_wanted_slots() - num_known <= num_tokens_ / 2;
}

void PromptBudget::GrantToTenants(FairOrder::Queues& queues, int num_tokens) {
  queues_.clear();
  for (auto& [key, queue] : queues) {
    if (queue.step.num_wanted_tokens > 0) queues_.push_back(&queue);
  }
  // The smallest demands come first, so that what they leave over goes to the others. If there are
  // fewer tokens than tenants, those that have waited longest get them.
  const bool is_scarce = std::ssize(queues_) > num_tokens;
  std::ranges::sort(queues_, {}, [is_scarce](const TenantQueue* queue) {
    return std::tuple(queue->level, is_scarce ? 0 : queue->step.num_wanted_tokens,
                      queue->last_prompt, queue->seniority);
  });
  int num_left = num_tokens;
  for (auto next = queues_.begin(); next != queues_.end() && num_left > 0; ++next) {
    TenantQueue& queue = **next;
    const auto level_end =
        std::ranges::upper_bound(next, queues_.end(), queue.level, {}, &TenantQueue::level);
    const int share = static_cast<int>(CeilDiv(num_left, level_end - next));
    queue.step.num_granted_tokens = std::min(share, queue.step.num_wanted_tokens);
    queue.step.num_short_tokens = queue.step.num_granted_tokens / 2;
    queue.last_prompt = ++num_grants_;
    num_left -= queue.step.num_granted_tokens;
  }
}

void PromptBudget::SpendOnPrompts(std::vector<Work>& work) {
  short_tokens_.clear();
  for (const auto& [sequence, num_tokens, drafts] : work) {
    TenantQueue::Step& step = sequence->place.queue->step;
    const bool is_short = sequence->is_prompt() && MayPass(*sequence);
    const int count = is_short ? std::min(num_tokens, step.num_short_tokens) : 0;
    step.num_short_tokens -= count;
    step.num_granted_tokens -= count;
    short_tokens_.push_back(count);
  }
  for (size_t i = 0; i < work.size(); ++i) {
    auto& [sequence, num_tokens, drafts] = work[i];
    if (!sequence->is_prompt()) continue;
    int& num_left = sequence->place.queue->step.num_granted_tokens;
    const int count = std::min(num_tokens - short_tokens_[i], num_left);
    num_left -= count;
    num_tokens = short_tokens_[i] + count;
  }
}

}  // namespace kvrelay
