#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "common/base/token.h"
#include "kernels/views.h"

namespace kvrelay {

// Names the tokens from the start of a sequence to the end of one of its pages. Never reused, so
// nothing can be found under a prefix that has been forgotten.
using PrefixId = uint64_t;
inline constexpr PrefixId kEmptyPrefix = 0;

// Finds the page that holds given tokens after a given prefix. A hit compares both, so the hash
// affects speed alone. Not thread-safe.
class PrefixIndex {
 public:
  struct Entry {
    PrefixId prefix;  // up to the end of `page`
    PageId page;
  };

  PrefixIndex(int num_pages, uint64_t hash_mask);

  std::optional<Entry> Find(PrefixId parent, std::span<const Token> tokens) const;

  // Neither the key nor the page may be in the index yet.
  PrefixId Insert(PrefixId parent, std::span<const Token> tokens, PageId page);

  // Hands the entry of `from` to `to`, which holds the same KV.
  void Move(PageId from, PageId to);

  void Erase(PageId page);
  bool Contains(PageId page) const { return node_of_page_[page] != nullptr; }
  PrefixId PrefixOf(PageId page) const { return node_of_page_[page]->entry.prefix; }

 private:
  struct Node {
    PrefixId parent;
    std::vector<Token> tokens;
    Entry entry;
  };

  uint64_t Hash(PrefixId parent, std::span<const Token> tokens) const;

  const uint64_t hash_mask_;
  PrefixId last_prefix_ = kEmptyPrefix;
  std::unordered_multimap<uint64_t, Node> nodes_;
  std::vector<Node*> node_of_page_;
};

}  // namespace kvrelay
