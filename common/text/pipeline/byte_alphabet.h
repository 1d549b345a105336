// Byte-level BPE spells each byte as one printable character: a space is "Ġ", a newline "Ċ".
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kvrelay {

std::string ToByteAlphabet(std::string_view bytes);

// Returns nullopt if `text`, which is valid UTF-8, has a character outside the alphabet.
std::optional<std::string> FromByteAlphabet(std::string_view text);

}  // namespace kvrelay
