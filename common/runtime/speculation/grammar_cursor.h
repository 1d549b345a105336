#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/base/grammar.h"
#include "common/base/token.h"

namespace kvrelay {

// One choice's place in its grammar, with the mask of the tokens that may come next.
//
// Only the scheduler moves that place, with Append(). The runner looks ahead of it in a *trial*: it
// tries drafts, and ends the trial before it returns. Not thread-safe.
class GrammarCursor {
 public:
  // Starts before the first token of the output.
  GrammarCursor(std::shared_ptr<const Grammar> grammar, int vocab_size);

  // --- Outside a trial ---

  // Moves past `token`. Returns false, and changes nothing, if the grammar forbids it.
  bool Append(Token token);
  // The mask for SamplingPoint::allowed. It is computed once for each place, and is valid until
  // the next Append().
  std::span<const uint32_t> Mask();
  // Allocates the memory of Mask(), which a choice that is still queued does not need.
  void Reserve() { mask_.resize(num_words_); }
  // Guesses the tokens of the text that must come next. They are valid until the next call.
  std::span<const Token> GuessForced(int max_tokens);
  absl::Status CheckCost() const { return matcher_->CheckCost(); }

  // --- Trials ---

  // Starts or extends a trial. Returns false, and changes nothing, if the grammar forbids `token`.
  bool Try(Token token);
  // The mask after the tokens that have been tried. It is valid until the next call.
  std::span<const uint32_t> TrialMask();
  // Takes back the last token that was tried.
  void StepBack();
  // Takes back all of them, if there are any.
  void EndTrial();

 private:
  std::shared_ptr<const Grammar> grammar_;  // It must outlive the matcher.
  std::unique_ptr<GrammarMatcher> matcher_;
  int num_words_;
  int num_tried_ = 0;
  bool is_mask_current_ = false;
  std::vector<uint32_t> mask_;
  std::vector<uint32_t> trial_mask_;
  std::vector<Token> forced_;
};

}  // namespace kvrelay
