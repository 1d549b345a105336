#include "common/text/pipeline/byte_alphabet.h"

#include <array>
#include <cstdint>

#include "common/base/utf8.h"

namespace kvrelay {
namespace {

// Visible Latin-1 characters stand for themselves; the other bytes take U+0100 onwards.
constexpr std::array<char32_t, 256> kLetterOfByte = [] {
  std::array<char32_t, 256> letters{};
  char32_t spare = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    letters[byte] = visible ? byte : spare++;
  }
  return letters;
}();

// -1 for a character outside the alphabet.
constexpr auto kByteOfLetter = [] {
  std::array<int, kLetterOfByte[0xAD] + 1> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < 256; ++byte) bytes[kLetterOfByte[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string ToByteAlphabet(std::string_view bytes) {
  std::string text;
  for (const uint8_t byte : bytes) text += ToUtf8(kLetterOfByte[byte]);
  return text;
}

std::optional<std::string> FromByteAlphabet(std::string_view text) {
  std::string bytes;
  while (!text.empty()) {
    const std::string_view character = FirstCharacter(text);
    const char32_t letter = CodePointOf(character);
    if (letter >= kByteOfLetter.size() || kByteOfLetter[letter] < 0) return std::nullopt;
    bytes += static_cast<char>(kByteOfLetter[letter]);
    text.remove_prefix(character.size());
  }
  return bytes;
}

}  // namespace kvrelay
