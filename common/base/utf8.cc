#include "common/base/utf8.h"

#include <iconv.h>
#include <utf8proc.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>

#include "common/base/status.h"

namespace kvrelay {
namespace {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

bool IsContinuation(char byte) { return (byte & 0xC0) == 0x80; }

// The longest prefix of some bytes that is a character or the start of one, or else one bad byte.
struct Prefix {
  enum Kind { kCharacter, kUnfinished, kInvalid };
  Kind kind;
  size_t size;
};

Prefix ScanPrefix(std::string_view bytes) {
  const uint8_t lead = bytes[0];
  if (lead < 0x80) return {Prefix::kCharacter, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Prefix::kInvalid, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Prefix::kUnfinished, i};
    const uint8_t byte = bytes[i];
    if (byte < low || byte > high) return {Prefix::kInvalid, i};
    low = 0x80;
    high = 0xBF;
  }
  return {Prefix::kCharacter, size};
}

std::string Repair(std::string_view bytes, bool per_byte) {
  std::string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    const Prefix prefix = ScanPrefix(bytes);
    const bool valid = prefix.kind == Prefix::kCharacter;
    text += valid ? bytes.substr(0, prefix.size) : kReplacementCharacter;
    bytes.remove_prefix(!valid && per_byte ? 1 : prefix.size);
  }
  return text;
}

absl::StatusOr<std::string> FromUtf16(std::string bytes) {
  const iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1)
    return absl::ErrnoToStatus(errno, "this system cannot read UTF-16; save the text as UTF-8");
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t num_left = bytes.size();
  size_t room = text.size();
  iconv(converter, &from, &num_left, &to, &room);
  iconv_close(converter);
  if (num_left > 0) {
    return InvalidArgument("not text in UTF-8, and not valid UTF-16 at byte ",
                           bytes.size() - num_left, "; save it as UTF-8");
  }
  text.resize(text.size() - room);
  return text;
}

}  // namespace

absl::StatusOr<std::string> DecodeText(std::string bytes) {
  constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    KVRELAY_ASSIGN_OR_RETURN(bytes, FromUtf16(std::move(bytes)));
  }
  if (bytes.starts_with(kUtf8Mark)) bytes.erase(0, kUtf8Mark.size());
  if (bytes.find('\0') == std::string::npos) return bytes;
  return InvalidArgument(
      "not text in UTF-8: it has zero bytes, as UTF-16 without a byte order mark, UTF-32 and "
      "binary data do; save it as UTF-8");
}

absl::Status CheckUtf8(std::string_view bytes) {
  const std::optional<size_t> offset = FindInvalidUtf8(bytes);
  if (!offset) return absl::OkStatus();
  return InvalidArgument("not valid UTF-8 at byte ", *offset, "; convert it to UTF-8");
}

std::optional<size_t> FindInvalidUtf8(std::string_view bytes) {
  for (size_t offset = 0; offset < bytes.size();) {
    const Prefix prefix = ScanPrefix(bytes.substr(offset));
    if (prefix.kind != Prefix::kCharacter) return offset;
    offset += prefix.size;
  }
  return std::nullopt;
}

std::string ToValidUtf8(std::string_view bytes) { return Repair(bytes, /*per_byte=*/false); }

std::string ToValidUtf8PerByte(std::string_view bytes) { return Repair(bytes, /*per_byte=*/true); }

size_t UnfinishedUtf8Suffix(std::string_view bytes) {
  for (size_t size = 1; size <= std::min<size_t>(3, bytes.size()); ++size) {
    if (ScanPrefix(bytes.substr(bytes.size() - size)).kind == Prefix::kUnfinished) return size;
  }
  return 0;
}

std::string_view FirstCharacter(std::string_view text) {
  return text.substr(0, ScanPrefix(text).size);
}

std::string_view LastCharacter(std::string_view text) {
  size_t begin = text.size() - 1;
  while (begin > 0 && IsContinuation(text[begin])) --begin;
  return text.substr(begin);
}

size_t CountCharacters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, IsContinuation);
}

char32_t CodePointOf(std::string_view character) {
  utf8proc_int32_t code_point = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(character.data()), character.size(),
                   &code_point);
  return code_point;
}

std::string ToUtf8(char32_t code_point) {
  uint8_t bytes[4];
  return std::string(bytes, bytes + utf8proc_encode_char(code_point, bytes));
}

}  // namespace kvrelay
