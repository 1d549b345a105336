// How a worker talks to the program kvrelay-grammar.
//
// The arguments are the limits on CPU seconds and on bytes of memory. Standard input holds lists of
// strings: the vocabulary's spellings, each special token's text, spelling and id, the
// constraint's kind and text, and its choices. Standard output gets the compiled grammar as
// xgrammar serialises it, or the reason for a refusal.
#pragma once

#include <cstdint>
#include <istream>
#include <string>
#include <vector>

namespace kvrelay {

enum GrammarExitCode { kGrammarCompiled = 0, kGrammarRefused = 10, kGrammarOutOfMemory = 11 };

inline std::string PackStrings(const std::vector<std::string>& strings) {
  std::string bytes = std::to_string(strings.size()) + ' ';
  for (const std::string& string : strings) bytes += std::to_string(string.size()) + ' ' + string;
  return bytes;
}

inline std::vector<std::string> UnpackStrings(std::istream& input) {
  const auto read_size = [&] {
    size_t size = 0;
    (input >> size).ignore();
    return size;
  };
  std::vector<std::string> strings(read_size());
  for (std::string& string : strings) {
    string.resize(read_size());
    input.read(string.data(), std::ssize(string));
  }
  return strings;
}

}  // namespace kvrelay
