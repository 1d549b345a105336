#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvrelay::load {

// Splits a text into lines, which may end in LF, CRLF or CR.
std::vector<std::string> SplitLines(std::string_view text);

// Splits a line into cells, and removes their quotes and the spaces around them.
std::vector<std::string> SplitCells(std::string_view line, char delimiter);

// Quotes text as a CSV cell that no spreadsheet takes for a formula.
std::string TextCell(std::string_view text);

// Normalises a column name or key: "Context Tokens" and "context_tokens" give "contexttokens".
std::string PlainName(std::string_view name);

}  // namespace kvrelay::load
