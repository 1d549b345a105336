// The steps that cut text into words, across which BPE never merges.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <functional>
#include <span>
#include <string>

#include "common/text/pipeline/pattern.h"

namespace kvrelay {

struct Word {
  std::string text;          // Valid UTF-8, never empty.
  bool starts_text = false;  // Nothing comes before it, not even an added token.
};

using WordSink = absl::FunctionRef<absl::Status(Word)>;

// Passes the pieces of one word to the sink, and stops at its first failure. Thread-safe.
using PreTokenizer = std::function<absl::Status(Word, WordSink)>;

// What a split does with the text that matches, as in Hugging Face's tokenizers.
enum class SplitBehavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

// With `invert`, the gaps between matches count as the matches.
PreTokenizer SplitPreTokenizer(Pattern pattern, SplitBehavior behavior, bool invert);

// Puts `prefix` before each word that lacks it, or only before the word that starts the text.
PreTokenizer PrefixPreTokenizer(std::string prefix, bool first_word_only);

// Spells each space as `replacement`.
PreTokenizer SpacePreTokenizer(std::string replacement);

// Spells each byte in the alphabet of byte-level BPE.
PreTokenizer ByteAlphabetPreTokenizer();

absl::Status PreTokenize(std::span<const PreTokenizer> steps, Word text, WordSink sink);

}  // namespace kvrelay
