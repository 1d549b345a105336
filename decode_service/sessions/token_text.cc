#include "decode_service/sessions/token_text.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cstring>

namespace kvrelay {

TokenText::TokenText(const Tokenizer& tokenizer, std::span<const Token> tokens,
                     bool skip_special_tokens) {
  for (const Token token : tokens) {
    if (token != kNoToken && !(skip_special_tokens && tokenizer.IsSpecial(token))) {
      bytes_ += tokenizer.BytesOf(token);
    }
    offsets_.push_back(bytes_.size());
  }
}

SlotRange TokenText::TokensOf(ByteRange range) const {
  const auto index_of = [this](auto place) { return static_cast<int>(place - offsets_.begin()); };
  const int end = index_of(std::ranges::lower_bound(offsets_, range.end));
  if (range.begin == range.end) return {end, end};
  return {index_of(std::ranges::upper_bound(offsets_, range.begin)) - 1, end};
}

std::optional<ByteRange> TokenText::FindContent(std::string_view content, size_t offset) const {
  const absl::string_view trimmed = absl::StripAsciiWhitespace({content.data(), content.size()});
  for (const std::string_view wanted : {content, {trimmed.data(), trimmed.size()}}) {
    // memmem() takes linear time whatever the text is, which std::string::find() does not.
    const auto* const place = static_cast<const char*>(
        memmem(bytes_.data() + offset, bytes_.size() - offset, wanted.data(), wanted.size()));
    if (place == nullptr) continue;
    const size_t begin = place - bytes_.data();
    return ByteRange{begin, begin + wanted.size()};
  }
  return std::nullopt;
}

}  // namespace kvrelay
