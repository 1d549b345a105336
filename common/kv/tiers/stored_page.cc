#include "common/kv/tiers/stored_page.h"

#include <openssl/sha.h>
#include <xxhash.h>

#include "common/base/check.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

constexpr std::string_view kPageMagic = "KVRPAGE1";
constexpr size_t kCheckedFrom = kPageMagic.size() + sizeof(uint64_t);

template <typename T>
std::string RawBytes(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

PageDigest DigestOf(std::string_view bytes) {
  PageDigest digest;
  KVRELAY_CHECK(
      SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data()));
  return digest;
}

// The magic and the checksum that belong at the start of `stored`.
std::string SealOf(std::string_view stored) {
  const uint64_t checksum = XXH3_64bits(&stored[kCheckedFrom], stored.size() - kCheckedFrom);
  return Cat(kPageMagic, RawBytes<uint64_t>({&checksum, 1}));
}

}  // namespace

StoredPageFormat::StoredPageFormat(const KvGeometry& geometry, uint64_t model_key,
                                   bool is_of_attachments)
    : geometry_(geometry), model_key_(model_key), is_of_attachments_(is_of_attachments) {}

int64_t StoredPageFormat::size_bytes() const {
  const int64_t window_bytes = geometry_.WindowPageBytes();
  return header_bytes() + (is_of_attachments_ ? window_bytes + geometry_.StateBytes()
                                              : geometry_.PageBytes() - window_bytes);
}

bool StoredPageFormat::Has(int layer) const {
  const LayerShape shape = geometry_.ShapeOf(layer);
  const bool is_attached = shape.is_recurrent() || geometry_.window.Contains(layer);
  return shape != LayerShape() && is_attached == is_of_attachments_;
}

int64_t StoredPageFormat::header_bytes() const {
  return static_cast<int64_t>(kCheckedFrom + sizeof(PageDigest) + page_size() * sizeof(Token));
}

std::string StoredPageFormat::Identity(std::span<const Token> tokens, int index,
                                       const PageDigest& digest) const {
  return RawBytes<unsigned char>(digest) +
         RawBytes(tokens.subspan(static_cast<size_t>(index) * page_size(), page_size()));
}

std::vector<PageDigest> StoredPageFormat::DigestsOf(std::span<const Token> tokens,
                                                    CacheScope scope) const {
  PageDigest digest =
      DigestOf(Cat(kPageMagic, " ", model_key_, " ", NameOf(geometry_.dtype), " ", page_size(), " ",
                   scope.tenant, scope.has_long_factors ? " long" : " short",
                   is_of_attachments_ ? " attachments" : "",
                   geometry_.window.size > 0 ? " apart from the window" : ""));
  std::vector<PageDigest> digests;
  for (int index = 0; index < std::ssize(tokens) / page_size(); ++index) {
    digest = digests.emplace_back(DigestOf(Identity(tokens, index, digest)));
  }
  return digests;
}

std::string StoredPageFormat::Gather(const PinnedPages& pages, std::span<const Token> tokens,
                                     int index, const PageDigest& digest) const {
  std::string stored = std::string(kCheckedFrom, '\0') + Identity(tokens, index, digest);
  stored.resize(size_bytes());
  char* next = stored.data() + header_bytes();
  for (int layer = 0; layer < geometry_.num_layers; ++layer) {
    if (!Has(layer)) continue;
    const KvSlots slots = pages.PageAt(index, layer);
    pages.store().Gather(slots, geometry_.dtype, next);
    next += slots.count * geometry_.ShapeOf(layer).SlotBytes(geometry_.dtype);
  }
  stored.replace(0, kCheckedFrom, SealOf(stored));
  return stored;
}

bool StoredPageFormat::Scatter(std::string_view stored, const PinnedPages& pages,
                               std::span<const Token> tokens, int index,
                               const PageDigest& digest) const {
  if (std::ssize(stored) != size_bytes() ||
      !stored.starts_with(SealOf(stored) + Identity(tokens, index, digest))) {
    return false;
  }
  const char* next = stored.data() + header_bytes();
  for (int layer = 0; layer < geometry_.num_layers; ++layer) {
    if (!Has(layer)) continue;
    const KvSlots slots = pages.PageAt(index, layer);
    pages.store().Scatter(slots, geometry_.dtype, next);
    next += slots.count * geometry_.ShapeOf(layer).SlotBytes(geometry_.dtype);
  }
  return true;
}

}  // namespace kvrelay
