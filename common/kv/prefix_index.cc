#include "common/kv/prefix_index.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "common/base/check.h"

namespace kvrelay {

PrefixIndex::PrefixIndex(int num_pages, uint64_t hash_mask)
    : hash_mask_(hash_mask), node_of_page_(num_pages) {}

uint64_t PrefixIndex::Hash(PrefixId parent, std::span<const Token> tokens) const {
  return XXH3_64bits_withSeed(tokens.data(), tokens.size_bytes(), parent) & hash_mask_;
}

std::optional<PrefixIndex::Entry> PrefixIndex::Find(PrefixId parent,
                                                    std::span<const Token> tokens) const {
  for (auto [it, end] = nodes_.equal_range(Hash(parent, tokens)); it != end; ++it) {
    const Node& node = it->second;
    if (node.parent == parent && std::ranges::equal(node.tokens, tokens)) return node.entry;
  }
  return std::nullopt;
}

PrefixId PrefixIndex::Insert(PrefixId parent, std::span<const Token> tokens, PageId page) {
  KVRELAY_CHECK(!Contains(page));
  Node node{parent, {tokens.begin(), tokens.end()}, {++last_prefix_, page}};
  node_of_page_[page] = &nodes_.emplace(Hash(parent, tokens), std::move(node))->second;
  return last_prefix_;
}

void PrefixIndex::Move(PageId from, PageId to) {
  KVRELAY_CHECK(Contains(from) && !Contains(to));
  node_of_page_[to] = std::exchange(node_of_page_[from], nullptr);
  node_of_page_[to]->entry.page = to;
}

void PrefixIndex::Erase(PageId page) {
  const Node* node = std::exchange(node_of_page_[page], nullptr);
  auto it = nodes_.equal_range(Hash(node->parent, node->tokens)).first;
  while (&it->second != node) ++it;
  nodes_.erase(it);
}

}  // namespace kvrelay
