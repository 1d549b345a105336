#include "common/text/template/unicode.h"

#include <utf8proc.h>

#include <algorithm>

namespace kvrelay::jinja {
namespace {

char32_t PopLastChar(std::string_view& text) {
  std::string_view last = LastCharacter(text);
  text.remove_suffix(last.size());
  return PopChar(last);
}

bool InCategories(char32_t c, std::initializer_list<utf8proc_category_t> categories) {
  return std::find(categories.begin(), categories.end(), utf8proc_category(c)) != categories.end();
}

// This and the next approximate two Unicode properties that utf8proc does not have.
bool IsCased(char32_t c) {
  return InCategories(c, {UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LL, UTF8PROC_CATEGORY_LT}) ||
         utf8proc_toupper(c) != utf8proc_tolower(c) || c == U'ª' || c == U'º';
}

bool IsCaseIgnorable(char32_t c) {
  return std::u32string_view(U"'.:·‘’").find(c) != std::u32string_view::npos ||
         InCategories(c, {UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME, UTF8PROC_CATEGORY_CF,
                          UTF8PROC_CATEGORY_LM, UTF8PROC_CATEGORY_SK});
}

// Whether the first character that `pop` yields, past marks and apostrophes, is cased.
bool LetterAdjoins(std::string_view text, char32_t (*pop)(std::string_view&)) {
  while (!text.empty()) {
    if (const char32_t c = pop(text); !IsCaseIgnorable(c)) return IsCased(c);
  }
  return false;
}

// The letters that a ligature or the like stands for, else `c` itself. utf8proc maps case one
// character to one, but its case folding knows these.
std::u32string Expand(char32_t c) {
  utf8proc_int32_t folded[4];
  const auto size = utf8proc_decompose_char(c, folded, 4, UTF8PROC_CASEFOLD, nullptr);
  if (size < 2 || size > 4 || InCategories(c, {UTF8PROC_CATEGORY_LU})) return {c};
  return {folded, folded + size};
}

std::string TitleChar(char32_t c) {
  const char32_t simple = utf8proc_totitle(c);
  if (c != U'ß' && (simple != c || InCategories(c, {UTF8PROC_CATEGORY_LT}))) {
    return ToUtf8(simple);
  }
  std::string out;
  bool seen_letter = false;
  for (const char32_t part : Expand(c)) {
    // The only iota that follows a letter here is a subscript, which folding spelled out.
    out += ToUtf8(!seen_letter ? utf8proc_totitle(part) : part == U'ι' ? U'\u0345' : part);
    seen_letter |= IsCased(part);
  }
  return out;
}

std::string LowerChar(std::string_view before, char32_t c, std::string_view after) {
  if (c == U'İ') return "i\u0307";
  if (c == U'Σ' && LetterAdjoins(before, PopLastChar) && !LetterAdjoins(after, PopChar)) return "ς";
  return ToUtf8(utf8proc_tolower(c));
}

enum class Capitals { kNone, kFirst, kEachWord };

std::string LowerExcept(Capitals capitals, std::string_view text) {
  std::string out;
  bool capital = capitals != Capitals::kNone;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view before = text.substr(0, text.size() - rest.size());
    const char32_t c = PopChar(rest);
    out += capital ? TitleChar(c) : LowerChar(before, c, rest);
    capital = capitals == Capitals::kEachWord && !IsCased(c);
  }
  return out;
}

}  // namespace

char32_t PopChar(std::string_view& text) {
  const std::string_view first = FirstCharacter(text);
  text.remove_prefix(first.size());
  return CodePointOf(first);
}

bool IsSpace(char32_t c) {
  return IsLineBreak(c) || c == '\t' || c == 0x1F || InCategories(c, {UTF8PROC_CATEGORY_ZS});
}

bool IsLineBreak(char32_t c) {
  return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 ||
         c == 0x2029;
}

bool IsDigit(char32_t c) { return InCategories(c, {UTF8PROC_CATEGORY_ND}); }

bool IsPrintable(char32_t c) {
  return c == ' ' ||
         !InCategories(c, {UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CF, UTF8PROC_CATEGORY_CO,
                           UTF8PROC_CATEGORY_CN, UTF8PROC_CATEGORY_ZL, UTF8PROC_CATEGORY_ZP,
                           UTF8PROC_CATEGORY_ZS});
}

std::string_view StripLeft(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && IsSpace(PopChar(rest));) text = rest;
  return text;
}

std::string_view StripRight(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && IsSpace(PopLastChar(rest));) text = rest;
  return text;
}

std::string Upper(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    for (const char32_t part : Expand(PopChar(text))) out += ToUtf8(utf8proc_toupper(part));
  }
  return out;
}

std::string Lower(std::string_view text) { return LowerExcept(Capitals::kNone, text); }
std::string Capitalize(std::string_view text) { return LowerExcept(Capitals::kFirst, text); }
std::string Title(std::string_view text) { return LowerExcept(Capitals::kEachWord, text); }

}  // namespace kvrelay::jinja
