#include "decode_service/serving/interaction_output.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/text/detokenizer.h"

namespace kvrelay {

void InteractionOutput::AddGenerated(Token token, std::string_view text) {
  tokens_.push_back(token);
  num_generated_.push_back(num_generated() + 1);
  text_ += text;
}

std::string InteractionOutput::Spell(std::vector<int>& lengths) const {
  Detokenizer detokenizer(tokenizer_, skip_special_tokens_, /*continues_text=*/true);
  std::string text;
  lengths = {0};
  for (const Token token : tokens_) {
    text += detokenizer.Push(token);
    const bool is_whole = Detokenizer(detokenizer).Flush().empty();
    lengths.push_back(is_whole ? static_cast<int>(text.size()) : -1);
  }
  return text + detokenizer.Flush();
}

absl::StatusOr<InteractionOutput::Cut> InteractionOutput::CutAtToken(int position) const {
  if (position < 0 || position > std::ssize(tokens_)) {
    return InvalidArgument("token_position must be from 0 to the ", tokens_.size(),
                           " tokens sent, not ", position);
  }
  std::vector<int> lengths;
  Spell(lengths);
  // Text that was held back, or cut as a stop, comes with the injection's.
  const auto sent = std::find_if(lengths.rend() - position - 1, lengths.rend(), [this](int length) {
    return length >= 0 && length <= std::ssize(text_);
  });
  return Cut{position, *sent};
}

absl::StatusOr<InteractionOutput::Cut> InteractionOutput::CutAtByte(int offset) const {
  if (offset < 0 || offset > std::ssize(text_) || (text_[offset] & 0xC0) == 0x80) {
    return InvalidArgument("text_offset must lie between two characters of the ", text_.size(),
                           " bytes sent, and ", offset, " does not");
  }
  std::vector<int> lengths;
  Spell(lengths);
  // Tokens without text at the place, such as the end token, go.
  Cut cut;
  for (int count = 1; count < std::ssize(lengths) && lengths[count] <= offset; ++count) {
    if (lengths[count] > cut.num_bytes) cut = {count, lengths[count]};
  }
  cut.loose_text = text_.substr(cut.num_bytes, offset - cut.num_bytes);
  return cut;
}

std::string InteractionOutput::Inject(const Cut& cut, std::span<const Token> tokens) {
  tokens_.resize(cut.num_tokens);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  num_generated_.resize(cut.num_tokens + 1);
  num_generated_.insert(num_generated_.end(), tokens.size(), num_generated());
  std::vector<int> lengths;
  text_ = Spell(lengths);
  return text_.substr(cut.num_bytes);
}

}  // namespace kvrelay
