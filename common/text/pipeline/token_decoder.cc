#include "common/text/pipeline/token_decoder.h"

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
    // In place, since absl::StrReplaceAll allocates and this runs in every decode step.
    const std::string& with = is_first_token ? to_in_first_token : to;
    for (size_t at = 0; !from.empty() && (at = bytes.find(from, at)) != std::string::npos;
         at += with.size()) {
      bytes.replace(at, from.size(), with);
    }
  }
  // An added token need not be spelled in the alphabet.
  if (byte_level) return FromByteAlphabet(bytes).value_or(bytes);
  if (byte_fallback) {
    if (const std::optional<char> byte = ParseByteToken(bytes)) return std::string(1, *byte);
  }
  return bytes;
}

}  // namespace kvrelay
