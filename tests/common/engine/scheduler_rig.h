#pragma once

#include <map>
#include <utility>
#include <vector>

#include "common/engine/scheduler.h"
#include "tests/common/engine/requests.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {

// A scheduler without a model or a KV store. The rig invents the runner's outputs.
class SchedulerRig {
 public:
  // What a request's caller has been told.
  struct Caller {
    std::vector<OutputToken> tokens;
    RequestUpdate last;
  };
  // The requests of a pass, each with its number of tokens.
  using Pass = std::vector<std::pair<RequestHandle, int>>;

  explicit SchedulerRig(int original_context = EngineLimits().original_context, int max_drafts = 0,
                        bool overlaps = false)
      : scheduler(kv, {300, 1000, kv.page_size(), kv.num_pages(), original_context},
                  {.max_batch = 3, .prefill_chunk = 16}, max_drafts, /*release_memory=*/nullptr,
                  overlaps) {}

  // The token that the rig samples at this index of any sequence.
  static Token TokenAt(size_t index) { return static_cast<Token>(100 + index); }

  // Handles count from 1.
  RequestHandle Add(Request request) {
    scheduler.Add(++last_handle_, std::move(request));
    return last_handle_;
  }

  const Sequence& SequenceOf(RequestHandle handle) const {
    return scheduler.requests().at(handle).choices.front().sequence;
  }

  Pass Step() {
    Pass pass;
    do {
      const StepPlan& plan = scheduler.Schedule();
      for (const SequenceInput& input : plan.sequences) {
        for (const Sequence* sequence : scheduler.sequences()) {
          if (sequence->table.get() != input.table) continue;
          pass.emplace_back(sequence->request, input.tokens.size());
        }
      }
      ops.insert(ops.end(), plan.kv_ops.begin(), plan.kv_ops.end());
      StepOutput output = Invent(plan);
      for (const RequestState* state : scheduler.Update(output).updates) {
        Caller& caller = callers[state->handle()];
        caller.last = state->update;
        caller.tokens.insert(caller.tokens.end(), caller.last.tokens.begin(),
                             caller.last.tokens.end());
      }
      scheduler.ClearEvents();
    } while (scheduler.is_in_step());
    return pass;
  }

  void Step(int count) {
    while (count-- > 0) Step();
  }

  KvManager kv{{.num_pages = 20, .page_size = 4}};
  Scheduler scheduler;
  std::map<RequestHandle, Caller> callers;
  std::vector<KvOp> ops;  // All that the plans have asked for.
  absl::Status swap_in_status;
  bool are_logits_finite = true;

 private:
  // Every draft is right, and so every tree is a chain that is accepted whole.
  StepOutput Invent(const StepPlan& plan) {
    StepOutput output;
    for (const KvOp& op : plan.kv_ops) {
      const auto* swap_in = std::get_if<SwapInOp>(&op);
      if (!swap_in || swap_in_status.ok()) continue;
      output.swap_in_failures.push_back({swap_in->owner, swap_in_status});
    }
    if (!plan.draft_requests.empty()) trees_.clear();
    for (const DraftRequest& request : plan.draft_requests) {
      const Acceptance certain({1}, /*memory=*/1);
      DraftTree& tree = trees_.emplace_back();
      for (int node = 0; node < request.max_nodes; ++node) {
        tree.Grow(node - 1, TokenAt(request.tokens().size() + node), /*kind=*/0, certain);
      }
      output.drafts = trees_;
    }
    for (const SampleRequest& sample : plan.samples) {
      SampleResult& result = output.samples.emplace_back();
      if (are_logits_finite)
        result.token = sample.given.value_or(TokenAt(sample.point.tokens.size()));
      if (sample.given) result.logprobs = Logprobs{{*sample.given, -1}};
    }
    for (const SequenceInput& input : plan.sequences) {
      std::vector<SampleResult>& samples = output.samples_after_drafts.emplace_back();
      for (int node = 0; input.drafts && node < input.drafts->size(); ++node) {
        samples.push_back({TokenAt(input.first_index + 2 + node)});
      }
    }
    return output;
  }

  RequestHandle last_handle_ = 0;
  std::vector<DraftTree> trees_;
};

}  // namespace kvrelay::test
