#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvrelay {

// A chain of Hugging Face decoders, in a form that can work one token at a time.
struct TokenDecoder {
  struct Replacement {
    std::string from;
    std::string to;
    std::string to_in_first_token;
  };

  // Returns the bytes that the token spelled `text` adds to the output. They may be part of a
  // character.
  std::string BytesOf(std::string_view text, bool is_first_token) const;

  // Applied to each token, in this order.
  std::vector<Replacement> replacements;
  bool byte_level = false;     // Tokens are spelled in the byte alphabet.
  bool byte_fallback = false;  // "<0x0A>" is one byte.

  // The output loses up to `max_stripped` leading copies of the character `stripped`.
  std::string stripped;
  int max_stripped = 0;
};

}  // namespace kvrelay
