#include "decode_service/serving/choice_writer.h"

#include <algorithm>
#include <span>

#include "common/text/tokenizer.h"

namespace kvrelay {

ChoiceWriter::ChoiceWriter(const Tokenizer& tokenizer, const StopRules& stop,
                           const StopStrings& stop_strings, bool skip_special_tokens)
    : tokenizer_(tokenizer),
      stop_(stop),
      has_stop_strings_(!stop_strings.empty()),
      detokenizer_(tokenizer, skip_special_tokens, /*continues_text=*/true),
      matcher_(stop_strings) {
  size_t max_length = 1;
  for (const std::vector<Token>& sequence : stop.sequences) {
    max_length = std::max(max_length, sequence.size());
  }
  last_tokens_.resize(max_length, kNoToken);
  token_offsets_.resize(max_length);
}

FinishReason ChoiceWriter::Append(Token token, std::string& text) {
  std::shift_left(last_tokens_.begin(), last_tokens_.end(), 1);
  last_tokens_.back() = token;
  const bool may_stop = ++num_tokens_ > stop_.min_tokens;
  const bool is_end_token = may_stop && std::ranges::count(stop_.tokens, token) > 0;
  const SequenceMatch match = MatchSequences();
  const size_t num_cut_tokens = may_stop ? match.num_whole : 0;

  std::shift_left(token_offsets_.begin(), token_offsets_.end(), 1);
  token_offsets_.back() = num_fed_bytes_;
  const bool stops = is_end_token || num_cut_tokens > 0;
  bool hit_string = !is_end_token && FeedToken(token, may_stop);
  if (!stops && !hit_string && num_tokens_ < stop_.max_tokens) {
    ReleaseAllBut(match.num_partial, text);
    return FinishReason::kNone;
  }
  hit_string = hit_string || Feed(detokenizer_.Flush(), may_stop) ||
               (is_end_token && FeedHiddenIfSpecial(token, may_stop));
  if (!hit_string) held_ += matcher_.Flush();
  ReleaseAllBut(num_cut_tokens, text);
  return stops || hit_string ? FinishReason::kStop : FinishReason::kLength;
}

ChoiceWriter::SequenceMatch ChoiceWriter::MatchSequences() const {
  const std::span<const Token> output = last_tokens_;
  SequenceMatch match;
  for (const std::vector<Token>& sequence : stop_.sequences) {
    for (size_t length = sequence.size(); length > 0; --length) {
      if (!std::ranges::equal(output.last(length), std::span(sequence).first(length))) continue;
      size_t& longest = length == sequence.size() ? match.num_whole : match.num_partial;
      longest = std::max(longest, length);
    }
  }
  return match;
}

bool ChoiceWriter::FeedToken(Token token, bool may_stop) {
  const std::string piece = detokenizer_.Push(token);
  return piece.empty() ? FeedHiddenIfSpecial(token, may_stop) : Feed(piece, may_stop);
}

bool ChoiceWriter::FeedHiddenIfSpecial(Token token, bool may_stop) {
  if (!has_stop_strings_) return false;
  if (!tokenizer_.Decode({&token, 1}, /*skip_special_tokens=*/true).empty()) return false;
  const StopMatcher::Result result = matcher_.PushHidden(tokenizer_.BytesOf(token), may_stop);
  held_ += result.text;
  return result.stopped;
}

bool ChoiceWriter::Feed(std::string_view piece, bool may_stop) {
  num_fed_bytes_ += piece.size();
  const StopMatcher::Result result = matcher_.Push(piece, may_stop);
  held_ += result.text;
  return result.stopped;
}

void ChoiceWriter::ReleaseAllBut(size_t num_tokens, std::string& text) {
  const size_t end =
      num_tokens == 0 ? num_fed_bytes_ : token_offsets_[token_offsets_.size() - num_tokens];
  const size_t size = std::min(held_.size(), end - num_released_bytes_);
  text.append(held_, 0, size);
  held_.erase(0, size);
  num_released_bytes_ += size;
}

}  // namespace kvrelay
