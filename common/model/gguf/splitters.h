// How each byte-level tokenizer cuts text into words. GGUF stores only a name for that, in
// tokenizer.ggml.pre.
#pragma once

#include <string>
#include <string_view>

namespace kvrelay::gguf {

struct Splitter {
  std::string_view name;
  std::string_view pattern;  // Of a word. If it is empty, GPT-2's is used.
  bool isolates_digits = false;
  bool normalizes = false;      // To NFC.
  bool ignores_merges = false;  // Whether a word that is in the vocabulary is one token.
  bool adds_bos = false;        // Unless the file says otherwise.
};

// Null if the name is not known.
const Splitter* FindSplitter(std::string_view name);

// Joined by commas.
std::string ListSplitters();

}  // namespace kvrelay::gguf
