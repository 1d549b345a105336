// Decoding, checking, repairing and walking UTF-8.
#pragma once

#include <absl/status/statusor.h>

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace kvrelay {

// Turns the bytes of a text file into UTF-8 without a byte order mark. UTF-16 must have a mark, as
// Notepad and PowerShell write it. Other bytes pass unchecked, unless one of them is zero.
absl::StatusOr<std::string> DecodeText(std::string bytes);

// Fails, naming the first bad byte, unless `bytes` are valid UTF-8.
absl::Status CheckUtf8(std::string_view bytes);

// The offset of the first byte that is not part of a valid character, if there is one.
std::optional<size_t> FindInvalidUtf8(std::string_view bytes);

// Replaces each maximal invalid subsequence with U+FFFD, as Unicode recommends.
std::string ToValidUtf8(std::string_view bytes);

// Replaces each byte that is not part of a valid character with U+FFFD, as SentencePiece does.
std::string ToValidUtf8PerByte(std::string_view bytes);

// How many bytes at the end begin a character that more bytes could complete: 0 to 3.
size_t UnfinishedUtf8Suffix(std::string_view bytes);

// The first and the last character of valid UTF-8 that is not empty.
std::string_view FirstCharacter(std::string_view text);
std::string_view LastCharacter(std::string_view text);

size_t CountCharacters(std::string_view text);

// Convert between one valid character and its code point.
char32_t CodePointOf(std::string_view character);
std::string ToUtf8(char32_t code_point);

}  // namespace kvrelay
