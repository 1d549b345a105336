#include "decode_service/serving/answer_place.h"

#include <algorithm>
#include <optional>
#include <string>

#include "decode_service/sessions/token_text.h"
#include "decode_service/sessions/transcript.h"

namespace kvrelay {
namespace {

int IndexOfFirstSpecial(std::span<const Token> tokens, const Tokenizer& tokenizer) {
  return std::ranges::find_if(tokens, [&](Token token) { return tokenizer.IsSpecial(token); }) -
         tokens.begin();
}

// Looks for the reasoning, the content and the first call's name, one after another from `offset`
// on. A template may leave any of them out.
struct FoundTexts {
  FoundTexts(const ChatMessage& answer, const TokenText& text, size_t offset) : end(offset) {
    const std::string name = answer.tool_calls.empty() ? "" : answer.tool_calls.front().name;
    for (const std::string& wanted : {answer.reasoning.value_or(""), ContentAsText(answer), name}) {
      const std::optional<ByteRange> place = text.FindContent(TrimWhitespace(wanted), end);
      if (!place) continue;
      end = place->end;
      ++count;
    }
  }

  int count = 0;
  size_t end;  // Of the last one that was found.
};

}  // namespace

AnswerFinder::AnswerFinder(const PromptEncoder& encoder, std::span<const Token> tokens)
    : tokenizer_(encoder.tokenizer()),
      tokens_(tokens),
      header_(encoder.EncodeAfter({{{"user", "?"}}}, 0).value_or(std::vector<Token>())),
      end_tokens_(tokenizer_.eos_tokens().begin(), tokenizer_.eos_tokens().end()) {
  const Chat chat{{{"user", "?"}, {"assistant", "!"}, {"user", "?"}}};
  const std::vector<Token> closing = encoder.EncodeAfter(chat, 1).value_or(std::vector<Token>());
  const int index = IndexOfFirstSpecial(closing, tokenizer_);
  if (index < std::ssize(closing)) end_tokens_.push_back(closing[index]);

  // Some templates end a call with a token of its own.
  const Chat calling{
      {{"user", "?"}, {.role = "assistant", .tool_calls = {{"a00000000", "f", "{}"}}}},
      {.add_generation_prompt = false}};
  std::vector<Token> call = encoder.EncodeAfter(calling, 0).value_or(std::vector<Token>());
  std::erase_if(call, [&](Token token) { return !tokenizer_.IsSpecial(token); });
  if (!call.empty() && std::ranges::count(header_, call.back()) == 0) {
    end_tokens_.push_back(call.back());
  }
}

int AnswerFinder::SkipHeader(SlotRange gap) const {
  std::span<const Token> header = header_;
  int begin = gap.begin;
  // A result ends otherwise than a question does, so the two are compared from their end tokens on.
  if (const int index = IndexOfFirstSpecial(header, tokenizer_); index < std::ssize(header)) {
    header = header.subspan(index + 1);
    begin += IndexOfFirstSpecial(tokens_.subspan(gap.begin, gap.size()), tokenizer_) + 1;
    if (begin > gap.end) return gap.begin;
  }
  const std::span<const Token> rest = tokens_.subspan(begin, gap.end - begin);
  return begin + static_cast<int>(std::ranges::mismatch(rest, header).in1 - rest.begin());
}

SlotRange AnswerFinder::Find(const ChatMessage& answer, SlotRange gap, bool is_shared) const {
  const auto is_end = [&](int index) {
    return std::ranges::count(end_tokens_, tokens_[index]) > 0;
  };
  int begin = SkipHeader(gap);
  if (is_shared) {
    // The first end token is this answer's.
    int end = begin;
    while (end < gap.end && !is_end(end)) ++end;
    gap.end = std::min(gap.end, end + 1);
  }
  const TokenText text(tokenizer_, tokens_.subspan(gap.begin, gap.size()),
                       /*skip_special_tokens=*/false);
  FoundTexts found(answer, text, text.OffsetOf(begin - gap.begin));
  if (const FoundTexts in_gap(answer, text, 0); in_gap.count > found.count) {
    begin = gap.begin;
    found = in_gap;
  }
  const int least_end = std::max(begin, gap.begin + text.TokensOf({found.end, found.end}).end);
  for (int end = gap.end - 1; end >= least_end; --end) {
    if (is_end(end)) return {begin, end};
  }
  return {begin, gap.end};
}

}  // namespace kvrelay
