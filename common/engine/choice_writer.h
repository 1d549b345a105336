#pragma once

#include <span>
#include <string>
#include <vector>

#include "common/engine/request.h"
#include "common/text/detokenizer.h"
#include "common/text/stop_matcher.h"

namespace kvrelay {

// Turns one choice's tokens into text, and decides where it ends. Text is held back only while it
// could still turn out to be the start of a stop string or a stop sequence. Stop strings also
// match the special tokens that the text leaves out.
class ChoiceWriter {
 public:
  // `stop` must outlive the writer. Its `tokens` are all that end a choice, EOS included, and its
  // `max_tokens` is the only limit on length.
  ChoiceWriter(const Tokenizer& tokenizer, const StopParams& stop, bool skip_special_tokens);

  // Takes the last token of `output`, which is everything generated so far.
  // Appends the text that has become final to `text`.
  FinishReason Append(std::span<const Token> output, std::string& text);

 private:
  struct SequenceMatch {
    size_t num_whole = 0;    // the longest stop sequence that ends the output
    size_t num_partial = 0;  // the longest start of one that does
  };

  SequenceMatch MatchSequences(std::span<const Token> output) const;
  // Each of these three returns whether it completed a stop string.
  bool FeedToken(Token token, bool may_stop);
  bool FeedHiddenIfSpecial(Token token, bool may_stop);
  bool Feed(std::string_view piece, bool may_stop);
  // Passes on the held text that precedes the last `num_tokens` tokens.
  void ReleaseAllBut(size_t num_tokens, std::string& text);

  const Tokenizer& tokenizer_;
  const StopParams& stop_;
  Detokenizer detokenizer_;
  StopMatcher matcher_;
  std::string held_;  // past the matcher, but not yet released
  // Offsets count the bytes that have left the detokenizer.
  size_t num_fed_bytes_ = 0;
  size_t num_released_bytes_ = 0;
  std::vector<size_t> token_offsets_;  // of the last tokens, as many as a stop sequence may have
};

}  // namespace kvrelay
