#include "common/runtime/speculation/draft_verifier.h"

#include <span>
#include <utility>

#include "common/kv/run_kv_ops.h"
#include "common/runtime/speculation/grammar_cursor.h"

namespace kvrelay {

void DraftVerifier::Verify(const StepInput& input, Rows logits, Speculator& speculator,
                           StepOutput& output) {
  walks_.clear();
  output.samples_after_drafts.resize(input.sequences.size());
  for (size_t i = 0; i < input.sequences.size(); ++i) {
    const SequenceInput& sequence = input.sequences[i];
    output.samples_after_drafts[i].clear();
    if (!sequence.drafts) continue;
    const SampleRequest& root = input.samples[sequence.first_sample];
    std::vector<Token>& tokens = speculator.state(sequence.draft_id).verified;
    tokens.insert(tokens.end(), root.point.tokens.begin() + tokens.size(), root.point.tokens.end());
    walks_.push_back({&sequence, &root, &output.samples_after_drafts[i], &tokens,
                      output.samples[sequence.first_sample].token});
  }

  // A sample depends on the tokens before it, so the trees are sampled one level at a time.
  while (true) {
    samples_.clear();
    for (Walk& walk : walks_) StepDown(walk);
    if (samples_.empty()) break;
    results_.resize(samples_.size());
    sampler_.Sample(logits, samples_, results_);
    for (auto result = results_.begin(); Walk & walk : walks_) {
      if (walk.sampled) walk.sampled = walk.results->emplace_back(std::move(*result++)).token;
    }
  }

  for (const Walk& walk : walks_) {
    CompactKv(walk);
    if (walk.sequence->grammar) walk.sequence->grammar->EndTrial();
    // The caller may keep fewer of the new tokens.
    walk.tokens->resize(walk.root_sample->point.tokens.size());
  }
}

// If the latest sample was drafted, asks for a sample from that draft's logits. If not, ends the
// walk.
void DraftVerifier::StepDown(Walk& walk) {
  if (!walk.sampled) return;
  const int parent = walk.depth == 0 ? DraftTree::kRoot : walk.path[walk.depth - 1];
  const std::optional<int> child = walk.sequence->drafts->Child(parent, *walk.sampled);
  GrammarCursor* const grammar = walk.sequence->grammar;
  if (!child || (grammar && !grammar->Try(*walk.sampled))) {
    walk.sampled.reset();
    return;
  }
  walk.path[walk.depth++] = *child;
  walk.tokens->push_back(*walk.sampled);
  SampleRequest& sample = samples_.emplace_back(*walk.root_sample);
  sample.row += 1 + *child;
  sample.point.tokens = *walk.tokens;
  if (grammar) sample.point.allowed = grammar->TrialMask();
  if (walk.depth >= walk.sequence->num_banned_samples) sample.point.banned = {};
}

void DraftVerifier::CompactKv(const Walk& walk) {
  const int first = walk.sequence->first_slot + 1;
  moves_.clear();
  for (int i = 0; i < walk.depth; ++i) {
    if (walk.path[i] != i)
      moves_.push_back({first + walk.path[i], first + i, 1, /*rotates=*/false});
  }
  if (moves_.empty()) return;
  const auto [pages, window_pages] = walk.sequence->table->lists();
  RewritePool(store_,
              {.old_pages = pages, .new_pages = pages, .moves = moves_, .attention = attention_},
              window_pages, window_pages);
}

}  // namespace kvrelay
