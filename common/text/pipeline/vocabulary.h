#pragma once

#include <absl/container/flat_hash_map.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/token.h"

namespace kvrelay {

// Maps a BPE model's ids to their spellings and back. Immutable and move-only.
class Vocabulary {
 public:
  Vocabulary() = default;

  // `texts` is indexed by id, and may have holes.
  explicit Vocabulary(std::vector<std::optional<std::string>> texts) : texts_(std::move(texts)) {
    ids_.reserve(texts_.size());
    for (Token id = 0; id < id_limit(); ++id) {
      if (texts_[id]) ids_.emplace(*texts_[id], id);
    }
  }

  Vocabulary(Vocabulary&&) = default;
  Vocabulary& operator=(Vocabulary&&) = default;

  std::optional<Token> Find(std::string_view text) const {
    const auto entry = ids_.find(text);
    return entry == ids_.end() ? std::nullopt : std::optional(entry->second);
  }

  std::optional<std::string_view> TextOf(Token id) const {
    if (id < 0 || id >= id_limit() || !texts_[id]) return std::nullopt;
    return *texts_[id];
  }

  int num_tokens() const { return static_cast<int>(ids_.size()); }

  // One more than the highest id.
  int id_limit() const { return static_cast<int>(texts_.size()); }

 private:
  std::vector<std::optional<std::string>> texts_;
  absl::flat_hash_map<std::string_view, Token> ids_;  // The keys point into `texts_`.
};

}  // namespace kvrelay
