#pragma once

#include <array>
#include <optional>
#include <vector>

#include "common/runtime/speculation/speculator.h"
#include "common/runtime/step.h"
#include "kernels/kv_rewrite.h"
#include "kernels/kv_store.h"
#include "kernels/sampler.h"

namespace kvrelay {

// Finds out which of a pass's drafts were right. A draft is accepted if it is the very token that
// was sampled, and the next token is then sampled from that draft's logits. Every token is
// therefore sampled exactly as it would be without drafts.
// Not thread-safe: it belongs to the engine thread.
class DraftVerifier {
 public:
  // The arguments must outlive the verifier.
  DraftVerifier(Sampler& sampler, KvStore& store, const AttentionSpec& attention)
      : sampler_(sampler), store_(store), attention_(attention) {}

  // Goes on from `output.samples`, fills `output.samples_after_drafts`, and moves the KV of each
  // sequence's accepted drafts into consecutive slots.
  void Verify(const StepInput& input, Rows logits, Speculator& speculator, StepOutput& output);

 private:
  // One sequence's way down its tree.
  struct Walk {
    const SequenceInput* sequence;
    const SampleRequest* root_sample;
    std::vector<SampleResult>* results;
    std::vector<Token>* tokens;    // The sequence's tokens, followed by the accepted drafts.
    std::optional<Token> sampled;  // The latest sample. Empty once the walk has ended.
    int depth = 0;
    std::array<int, kMaxDraftTokens> path{};  // The accepted nodes.
  };

  void StepDown(Walk& walk);
  void CompactKv(const Walk& walk);

  Sampler& sampler_;
  KvStore& store_;
  const AttentionSpec& attention_;

  std::vector<Walk> walks_;
  std::vector<SampleRequest> samples_;
  std::vector<SampleResult> results_;
  std::vector<SlotMove> moves_;
};

}  // namespace kvrelay
