#pragma once

#include <span>
#include <vector>

#include "common/format/positions.h"
#include "decode_service/serving/prompt_encoder.h"

namespace kvrelay {

// Finds the tokens of an answer that has reasoning or calls. Templates write those in too many ways
// to follow, so the answer is taken to be all that lies between its header and its end token. In
// doubt the range is too wide, since a cut must notice every token of the answer.
class AnswerFinder {
 public:
  // `tokens` are an encoded chat. Both arguments must outlive this.
  AnswerFinder(const PromptEncoder& encoder, std::span<const Token> tokens);

  // `gap` reaches from the end of the message before `answer` to the next content. With
  // `is_shared`, another such answer follows in it.
  SlotRange Find(const ChatMessage& answer, SlotRange gap, bool is_shared) const;

 private:
  int SkipHeader(SlotRange gap) const;

  const Tokenizer& tokenizer_;
  std::span<const Token> tokens_;
  std::vector<Token> header_;      // The framing from a question to its answer.
  std::vector<Token> end_tokens_;  // Those that can end an answer.
};

}  // namespace kvrelay
