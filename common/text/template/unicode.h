// Python's view of text, over UTF-8: a character is a code point. All text must be valid.
#pragma once

#include <string>
#include <string_view>

#include "common/base/utf8.h"

namespace kvrelay::jinja {

// Removes the first character and returns it.
char32_t PopChar(std::string_view& text);

bool IsSpace(char32_t c);
bool IsLineBreak(char32_t c);
bool IsDigit(char32_t c);
bool IsPrintable(char32_t c);

// Without leading, or trailing, white space.
std::string_view StripLeft(std::string_view text);
std::string_view StripRight(std::string_view text);

// The str methods of these names, with full case mapping: "ß" becomes "SS".
std::string Upper(std::string_view text);
std::string Lower(std::string_view text);
std::string Capitalize(std::string_view text);
std::string Title(std::string_view text);

}  // namespace kvrelay::jinja
