#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kvrelay {

// Cuts a stream of text at the first stop string, holding back only what may be the start of one.
//
// The first match is the one that ends first, and of those the longest, so the outcome does not
// depend on how the text is cut into pieces. Time is linear in the text for each stop string. If
// the stop strings and the pieces are valid UTF-8, so is every result. Not thread-safe.
class StopMatcher {
 public:
  struct Result {
    std::string text;  // Safe to emit. Never includes the stop string.
    bool stopped = false;
  };

  // Copies `stops`. An empty string never matches.
  explicit StopMatcher(std::span<const std::string> stops);

  // A match that ends in a piece pushed with `may_stop` false is ordinary text. After a stop, all
  // further text is dropped.
  Result Push(std::string_view piece, bool may_stop);

  // Ends the stream and returns what was held back.
  std::string Flush();

 private:
  // The Knuth-Morris-Pratt automaton of one stop string.
  struct Stop {
    explicit Stop(std::string stop);

    // Returns whether `byte` completes the string.
    bool Advance(char byte);

    std::string text;
    std::vector<size_t> border;  // [n]: the longest proper prefix of text[0, n) that also ends it.
    size_t num_matched = 0;      // Always less than text.size().
  };

  // Removes and returns all of the held text but its last `num_kept` bytes.
  std::string Release(size_t num_kept);

  std::vector<Stop> stops_;
  std::string buffer_;  // The held text is what follows the first `num_released_` bytes.
  size_t num_released_ = 0;
  bool stopped_ = false;
};

}  // namespace kvrelay
