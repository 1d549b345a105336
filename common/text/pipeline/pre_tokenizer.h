// The steps that cut text into words, across which BPE never merges.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "common/text/pipeline/pattern.h"

namespace kvrelay {

struct Word {
  std::string text;          // Valid UTF-8, never empty.
  bool starts_text = false;  // Nothing comes before it, not even an added token.
};

// Appends what becomes of one word. Thread-safe.
using PreTokenizer = std::function<absl::Status(Word, std::vector<Word>&)>;

// What becomes of a match.
enum class SplitBehavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

// With `invert`, the gaps between matches count as the matches.
PreTokenizer SplitPreTokenizer(Pattern pattern, SplitBehavior behavior, bool invert);

// Puts `prefix` before each word that lacks it, or only before the word that starts the text.
PreTokenizer PrefixPreTokenizer(std::string prefix, bool first_word_only);

// Spells each space as `replacement`.
PreTokenizer SpacePreTokenizer(std::string replacement);

// Spells each byte in the alphabet of byte-level BPE.
PreTokenizer ByteAlphabetPreTokenizer();

absl::StatusOr<std::vector<Word>> PreTokenize(std::span<const PreTokenizer> steps, Word text);

}  // namespace kvrelay
