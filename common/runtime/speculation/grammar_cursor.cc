#include "common/runtime/speculation/grammar_cursor.h"

#include <utility>

#include "common/base/check.h"
#include "kernels/sampling_rules.h"

namespace kvrelay {

GrammarCursor::GrammarCursor(std::shared_ptr<const Grammar> grammar, int vocab_size)
    : grammar_(std::move(grammar)),
      matcher_(grammar_->NewMatcher()),
      num_words_(NumMaskWords(vocab_size)) {}

bool GrammarCursor::Append(Token token) {
  KVRELAY_CHECK(num_tried_ == 0);
  if (!matcher_->Accept(token)) return false;
  is_mask_current_ = false;
  return true;
}

std::span<const uint32_t> GrammarCursor::Mask() {
  KVRELAY_CHECK(num_tried_ == 0);
  if (!std::exchange(is_mask_current_, true)) {
    Reserve();
    matcher_->FillMask(mask_);
  }
  return mask_;
}

std::span<const Token> GrammarCursor::GuessForced(int max_tokens) {
  forced_.clear();
  if (max_tokens > 0) matcher_->GuessForced(max_tokens, forced_);
  return forced_;
}

bool GrammarCursor::Try(Token token) {
  if (!matcher_->Accept(token)) return false;
  ++num_tried_;
  return true;
}

std::span<const uint32_t> GrammarCursor::TrialMask() {
  trial_mask_.resize(num_words_);
  matcher_->FillMask(trial_mask_);
  return trial_mask_;
}

void GrammarCursor::StepBack() {
  --num_tried_;
  matcher_->Rollback(1);
}

void GrammarCursor::EndTrial() {
  if (num_tried_ > 0) matcher_->Rollback(std::exchange(num_tried_, 0));
}

}  // namespace kvrelay
