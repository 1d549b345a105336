// A page of the prefix cache in the form in which it is kept outside the pool.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/kv/pinned_pages.h"
#include "common/kv/prefix_index.h"

namespace kvrelay {

// Names a page by its content: a SHA-256 of the model, the numerics, the geometry, the scope and
// all tokens up to the page's end. The pool can do with a 64-bit key because it compares every page
// of a prefix. A stored page is found without the pages before it, so its name must not collide.
using PageDigest = std::array<unsigned char, 32>;

// The format, in native byte order:
//   8 bytes   "KVRPAGE1"
//   8 bytes   XXH3-64 of all that follows
//   32 bytes  the digest
//   int32     [page_size] the page's tokens
//   for each layer, what KvStore::Gather() gives for the page
// A page's attachment, which is its window page or a snapshot, is stored like a page of its own,
// with another digest. Thread-safe.
class StoredPageFormat {
 public:
  StoredPageFormat(const KvGeometry& geometry, uint64_t model_key, bool is_of_attachments = false);

  int page_size() const { return geometry_.page_size; }
  int64_t size_bytes() const;

  // The digest of each whole page of `tokens`.
  std::vector<PageDigest> DigestsOf(std::span<const Token> tokens, CacheScope scope) const;

  // Both work on page `index` of `pages`, a sequence of `tokens`.
  std::string Gather(const PinnedPages& pages, std::span<const Token> tokens, int index,
                     const PageDigest& digest) const;
  // Returns false, and writes nothing, unless `stored` is intact and is that very page.
  bool Scatter(std::string_view stored, const PinnedPages& pages, std::span<const Token> tokens,
               int index, const PageDigest& digest) const;

 private:
  int64_t header_bytes() const;
  bool Has(int layer) const;
  std::string Identity(std::span<const Token> tokens, int index, const PageDigest& digest) const;

  const KvGeometry geometry_;
  const uint64_t model_key_;
  const bool is_of_attachments_;
};

}  // namespace kvrelay
