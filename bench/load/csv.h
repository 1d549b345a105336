#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvrelay::load {

// The lines of a text, whichever way they end.
std::vector<std::string> SplitLines(std::string_view text);

// Without their quotes, and without the spaces around them.
std::vector<std::string> SplitCells(std::string_view line, char delimiter);

// Quoted, and such that no spreadsheet takes it for a formula.
std::string TextCell(std::string_view text);

// "contexttokens" for "Context Tokens" or "context_tokens".
std::string PlainName(std::string_view name);

}  // namespace kvrelay::load
