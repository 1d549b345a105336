#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/engine/request.h"
#include "common/text/detokenizer.h"
#include "common/text/stop_matcher.h"

namespace kvrelay {

// Turns one choice's tokens into text, and decides where it ends. Text is held back only while it
// could still turn out to be the start of a stop string or a stop sequence. Stop strings also
// match the special tokens that the text leaves out. Not thread-safe.
class ChoiceWriter {
 public:
  // `tokenizer` and `stop` must outlive the writer.
  ChoiceWriter(const Tokenizer& tokenizer, const StopRules& stop, const StopStrings& stop_strings,
               bool skip_special_tokens);

  // Takes the choice's next token, and appends the text that has become final to `text`. The result
  // differs from that of StopRules::Check() only if the token completes a stop string.
  FinishReason Append(Token token, std::string& text);

  int num_tokens() const { return num_tokens_; }
  // The length of the tokens' text so far, with what is held back or was cut off.
  size_t num_fed_bytes() const { return num_fed_bytes_; }
  // The stop string that has ended the choice, or nothing.
  std::string_view stop_string() const { return matcher_.matched(); }

 private:
  // Lengths in tokens.
  struct SequenceMatch {
    size_t num_whole = 0;    // The longest stop sequence that ends the output.
    size_t num_partial = 0;  // The longest start of a stop sequence that ends the output.
  };

  SequenceMatch MatchSequences() const;
  // Each of these three returns whether it completed a stop string.
  bool FeedToken(Token token, bool may_stop);
  bool FeedHiddenIfSpecial(Token token, bool may_stop);
  bool Feed(std::string_view piece, bool may_stop);
  // Passes on the held text that precedes the last `num_tokens` tokens.
  void ReleaseAllBut(size_t num_tokens, std::string& text);

  const Tokenizer& tokenizer_;
  const StopRules& stop_;
  const bool has_stop_strings_;
  Detokenizer detokenizer_;
  StopMatcher matcher_;
  int num_tokens_ = 0;
  // Text that the matcher has let through, but that a stop sequence may still claim.
  std::string held_;
  // These count the bytes that have left the detokenizer.
  size_t num_fed_bytes_ = 0;
  size_t num_released_bytes_ = 0;
  // As many of the latest tokens as the longest stop sequence has, and where the text of each
  // began.
  std::vector<Token> last_tokens_;
  std::vector<size_t> token_offsets_;
};

}  // namespace kvrelay
