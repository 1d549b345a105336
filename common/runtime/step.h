// The plain data that goes into a ModelRunner and comes out of it.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <span>
#include <vector>

#include "common/base/clock.h"
#include "common/base/status.h"
#include "common/base/token.h"
#include "common/kv/kv_ops.h"
#include "common/kv/page_table.h"
#include "common/kv/run_kv_ops.h"
#include "common/kv/snapshot.h"
#include "common/model/layer_range.h"
#include "common/runtime/residuals.h"
#include "common/runtime/speculation/draft_request.h"
#include "common/runtime/speculation/draft_tree.h"
#include "kernels/sampler.h"

namespace kvrelay {

// One sequence's part of a forward pass.
struct SequenceInput {
  // The tokens to run, and the index and the KV slot of the first. Those two differ once a window
  // has dropped tokens.
  std::span<const Token> tokens;
  int first_index = 0;
  int first_slot = 0;
  // It has room for the tokens and the drafts. A hybrid's has also planned their runs.
  const PageTable* table = nullptr;
  const Provenance* provenance = nullptr;
  const Embeddings* embeddings = nullptr;  // For those of the tokens that are kNoToken.
  // The layers to run. Without the first, the tokens start from `residuals`. Without the last, they
  // get no logits.
  LayerRange layers;
  const Residuals* residuals = nullptr;

  // How many of the last tokens get a row of logits. Each draft gets a row after those.
  int num_logit_rows = 0;
  // The sequence's part of StepInput::samples, and of StepOutput::samples.
  int first_sample = 0;
  int num_samples = 0;

  // Whether its one sampled token is to be run at once, in a pass that is started before this one's
  // results are back. That pass has a row of logits for each such sequence, and the table has room.
  bool runs_ahead = false;

  // Guesses at the next tokens, or null. A sequence with drafts has one token and one sample.
  const DraftTree* drafts = nullptr;
  DraftId draft_id = kNoDraftId;
  // With drafts: min_tokens bans the stop tokens for this many of the sequence's next tokens.
  int num_banned_samples = 0;
  // With drafts: the sequence's place in its grammar, or null. It gives the mask that follows each
  // accepted draft, and the runner leaves it where it is.
  GrammarCursor* grammar = nullptr;
};

// The runner works through these fields in order, and any of them may be empty. What they point to
// must not change until the output has been read.
struct StepInput {
  // Whether other threads will write to pages that a pass which was started ahead may still use.
  bool hands_out_pages = false;
  std::vector<KvOp> kv_ops;
  // The sequences whose drafting state is no longer needed.
  std::vector<DraftId> released_drafts;

  // The sequences to propose drafts for, and the rows that their pass will have without drafts.
  std::vector<DraftRequest> draft_requests;
  int num_undrafted_rows = 0;

  // The forward pass. A sample's row counts the rows of logits over all the sequences.
  std::vector<SequenceInput> sequences;
  std::vector<SampleRequest> samples;
  // Whether the pass is the one that the previous input started ahead. The samples' rows are then
  // those of that pass, which may have more sequences.
  bool is_started = false;
};

struct StepOutput {
  std::vector<SwapInFailure> swap_in_failures;

  // A tree, often empty, for each draft request. They are valid until drafts are next requested.
  std::span<const DraftTree> drafts;

  // A result for each sample request.
  std::vector<SampleResult> samples;
  // For each sequence of a pass with drafts, the sample that follows each accepted draft. The first
  // accepted draft is the token of the sequence's own sample, the second is that of the first
  // sample here, and so on. Their KV is in the slots right after the sequence's token.
  std::vector<std::vector<SampleResult>> samples_after_drafts;
  // For each sequence of a pass in which some stop before the last layer, where its tokens stopped.
  std::vector<Residuals> residuals;

  Duration elapsed{};  // The pass took this long, with its drafting and sampling.
};

// The error for a sample that came back without a token, unless its point is a dead end of a
// grammar. `position` is that of its logits.
inline absl::Status LogitsNotFinite(int64_t position) {
  return Error(absl::StatusCode::kInternal, "the model's logits at position ", position,
               " are not finite; if a key or value was beyond f16's range, use --kv-dtype bf16 on "
               "every worker and no --wire-dtype f16; otherwise the weights may be damaged or, on "
               "a GPU, need a BF16 checkpoint");
}

}  // namespace kvrelay
