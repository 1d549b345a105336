#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kvrelay {

// A request's stop strings, prepared for matching. Immutable and thread-safe. Copies share one set
// of strings, so a request pays for them once, however many prompts and choices it has.
class StopStrings {
 public:
  StopStrings() = default;
  StopStrings(std::vector<std::string> texts);  // NOLINT(google-explicit-constructor)
  StopStrings(std::initializer_list<std::string> texts)
      : StopStrings(std::vector<std::string>(texts)) {}

  const std::string* begin() const { return shared_ ? shared_->texts.data() : nullptr; }
  const std::string* end() const { return begin() + size(); }
  size_t size() const { return shared_ ? shared_->texts.size() : 0; }
  bool empty() const { return size() == 0; }

  // Advances the match by one byte of text. `num_matched` holds, for each stop string, the length
  // of its longest proper prefix that ends the text. Returns the longest stop string that the
  // byte completes, or nothing.
  std::string_view Advance(std::span<uint32_t> num_matched, char byte) const;

 private:
  struct Shared {
    std::vector<std::string> texts;
    // The Knuth-Morris-Pratt tables, one after another: for each byte of a string, the length of
    // the longest proper prefix that ends there.
    std::vector<uint32_t> borders;
  };

  std::shared_ptr<const Shared> shared_;
};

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

  // An empty string never matches.
  explicit StopMatcher(StopStrings stops);

  // A match that ends in a piece pushed with `may_stop` false is ordinary text. After a stop, all
  // further text is dropped.
  Result Push(std::string_view piece, bool may_stop);

  // Like Push(), for text that is never emitted, such as a special token's. Stop strings are looked
  // for in the stream both with and without such pieces.
  Result PushHidden(std::string_view piece, bool may_stop);

  // Ends the stream and returns what was held back.
  std::string Flush();

  // The stop string that has ended the stream, or nothing.
  std::string_view matched() const { return matched_; }

 private:
  // The offsets of a hidden piece in the whole stream.
  struct HiddenPiece {
    size_t begin;
    size_t end;
  };

  Result Scan(std::string_view piece, bool may_stop, bool is_hidden);
  // How many of the last `num_bytes` of the whole stream are not hidden.
  size_t NumVisibleInLast(size_t num_bytes) const;
  // Removes and returns all of the held text but its last `num_kept` bytes.
  std::string Release(size_t num_kept);

  StopStrings stops_;
  std::vector<uint32_t> visible_matches_;  // The state for Advance(), in the visible text.
  std::vector<uint32_t> whole_matches_;    // The same in the whole stream, once the two differ.
  std::vector<HiddenPiece> hidden_;        // Only those that a match may still include.
  size_t num_scanned_ = 0;                 // Bytes of the whole stream.
  std::string buffer_;  // The held text is what follows the first `num_released_` bytes.
  size_t num_released_ = 0;
  std::string_view matched_;
};

}  // namespace kvrelay
