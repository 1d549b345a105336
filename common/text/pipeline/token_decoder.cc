#include "common/text/pipeline/token_decoder.h"

#include <absl/strings/str_replace.h>

#include <charconv>
#include <cstdint>
#include <optional>

#include "common/text/pipeline/byte_alphabet.h"

namespace kvrelay {
namespace {

std::optional<char> ParseByteToken(std::string_view text) {
  if (text.size() != 6 || !text.starts_with("<0x") || !text.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&text[3], &text[5], byte, 16).ptr != &text[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace

std::string TokenDecoder::BytesOf(std::string_view text, bool is_first_token) const {
  std::string bytes(text);
  for (const auto& [from, to, to_in_first_token] : replacements) {
    bytes = absl::StrReplaceAll(bytes, {{from, is_first_token ? to_in_first_token : to}});
  }
  // An added token need not be spelled in the alphabet.
  if (byte_level) return FromByteAlphabet(bytes).value_or(bytes);
  if (byte_fallback) {
    if (const std::optional<char> byte = ParseByteToken(bytes)) return std::string(1, *byte);
  }
  return bytes;
}

}  // namespace kvrelay
