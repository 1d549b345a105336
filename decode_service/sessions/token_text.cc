#include "decode_service/sessions/token_text.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cstring>

#include "common/base/utf8.h"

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

TokenText TokenText::OfContent(const Tokenizer& tokenizer, std::span<const Token> tokens,
                               std::string_view content) {
  TokenText text;
  std::string_view unmatched = TrimWhitespace(content);
  size_t num_compared = 0;  // Bytes of `text`.
  for (const Token token : tokens) {
    if (token != kNoToken && !tokenizer.IsSpecial(token)) {
      text.bytes_ += tokenizer.BytesOf(token);
    } else if (token != kNoToken) {
      // Bytes that the content lacks, such as the end of a header, are passed over.
      for (const char byte : ToValidUtf8(text.bytes().substr(num_compared))) {
        if (unmatched.starts_with(byte)) unmatched.remove_prefix(1);
      }
      if (const std::string special = tokenizer.BytesOf(token); unmatched.starts_with(special)) {
        text.bytes_ += special;
        unmatched.remove_prefix(special.size());
      }
      num_compared = text.bytes_.size();
    }
    text.offsets_.push_back(text.bytes_.size());
  }
  return text;
}

SlotRange TokenText::TokensOf(ByteRange range) const {
  const auto index_of = [this](auto place) { return static_cast<int>(place - offsets_.begin()); };
  const int end = index_of(std::ranges::lower_bound(offsets_, range.end));
  if (range.begin == range.end) return {end, end};
  return {index_of(std::ranges::upper_bound(offsets_, range.begin)) - 1, end};
}

std::optional<ByteRange> TokenText::FindContent(std::string_view content, size_t offset) const {
  for (const std::string_view wanted : {content, TrimWhitespace(content)}) {
    const size_t begin = FindText(bytes_, wanted, offset);
    if (begin != std::string_view::npos) return ByteRange{begin, begin + wanted.size()};
  }
  return std::nullopt;
}

std::string_view TrimWhitespace(std::string_view text) {
  const absl::string_view trimmed = absl::StripAsciiWhitespace({text.data(), text.size()});
  return {trimmed.data(), trimmed.size()};
}

size_t FindText(std::string_view text, std::string_view wanted, size_t offset) {
  const void* place =
      memmem(text.data() + offset, text.size() - offset, wanted.data(), wanted.size());
  return place ? static_cast<const char*>(place) - text.data() : std::string_view::npos;
}

}  // namespace kvrelay
