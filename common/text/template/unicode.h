// Python's view of text, over UTF-8: a character is a code point. All text must be valid.
#pragma once

#include <string>
#include <string_view>

namespace kvrelay::jinja {

bool IsValidUtf8(std::string_view text);

// The first or last character of a text that is not empty.
std::string_view FirstChar(std::string_view text);
std::string_view LastChar(std::string_view text);

// Removes the first character and returns it.
char32_t PopChar(std::string_view& text);

std::string EncodeChar(char32_t c);
size_t CountChars(std::string_view text);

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
