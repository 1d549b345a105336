// Unicode's rules, as the libraries under Hugging Face's tokenizers apply them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvrelay {

// Both ends are included.
struct CodePointRange {
  char32_t first;
  char32_t last;
};

bool IsWhitespace(char32_t code_point);

// Letters, marks, digits and connectors such as "_".
bool IsWordCharacter(char32_t code_point);

// What Unicode 15 and 16 added to a general category such as "L" or "Lo". Hugging Face's regular
// expressions know these characters; those of PCRE2 10.42 do not.
std::vector<CodePointRange> RecentMembersOf(std::string_view category);

// Normalisation form C of valid UTF-8, in O(n log n) time.
std::string ToNfc(std::string_view text);

}  // namespace kvrelay
