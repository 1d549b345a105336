#pragma once

#include <string>
#include <string_view>

namespace kvrelay {

// Returns `text` as a JSON string, with its quotes. Invalid UTF-8 becomes U+FFFD. For code that
// writes a few fields of JSON and need not compile the whole library.
std::string JsonString(std::string_view text);

}  // namespace kvrelay
