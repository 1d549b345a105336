#include "common/transfer/payload.h"

#include <algorithm>

#include "kernels/kv_halves.h"

namespace kvrelay {
namespace {

// This many bytes are moved and hashed at a time, so that the second step finds them in L1.
constexpr int64_t kRunBytes = 16 << 10;

// The longest run of `slots` from `first` on that has at most `max_tokens` and ends with a strip.
// It always reaches the end of the first strip, or of the slots.
KvSlots RunFrom(const KvSlots& slots, int first, int max_tokens) {
  const int end = (first + std::max(max_tokens, kStripTokens)) / kStripTokens * kStripTokens;
  return {slots.pages, slots.layer, first, std::min(end, slots.first + slots.count) - first};
}

// Returns the part of `pool` that has `slots`, and gives those their layer's number in it.
KvStore& PartWith(KvStore& pool, KvSlots& slots) {
  const auto [part, layer] = pool.PartOf(slots.layer);
  slots.layer = layer;
  return *part;
}

// Reads bytes that lie in several pieces. The caller must not read beyond the last one.
class PieceReader {
 public:
  PieceReader(std::span<const std::string_view> pieces, std::string& scratch)
      : later_(pieces), scratch_(scratch) {}

  // How many bytes Read() can return without copying them.
  int64_t num_contiguous() {
    for (; current_.empty(); later_ = later_.subspan(1)) current_ = later_.front();
    return std::ssize(current_);
  }

  // The result is valid until the next call.
  std::string_view Read(int64_t size_bytes) {
    if (size_bytes <= num_contiguous()) return ReadUpTo(size_bytes);
    scratch_.clear();
    scratch_.reserve(size_bytes);
    while (std::ssize(scratch_) < size_bytes) scratch_ += ReadUpTo(size_bytes - scratch_.size());
    return scratch_;
  }

 private:
  std::string_view ReadUpTo(int64_t size_bytes) {
    const int64_t size = std::min(size_bytes, num_contiguous());
    const std::string_view bytes = current_.substr(0, size);
    current_.remove_prefix(size);
    return bytes;
  }

  std::string_view current_;
  std::span<const std::string_view> later_;
  std::string& scratch_;
};

}  // namespace

void GatherAndHash(KvStore& pool, KvSlots slots, DType dtype, char* payload, ChunkHasher& hasher) {
  const KvStore& store = PartWith(pool, slots);
  const int64_t slot_bytes = store.geometry().ShapeOf(slots.layer).SlotBytes(dtype),
                row_bytes = slot_bytes / 2;
  const auto* const halves = dynamic_cast<const KvHalves*>(&store);
  if (!halves || HasScales(dtype)) {
    store.Gather(slots, dtype, payload);
    return hasher.Add({payload, static_cast<size_t>(slots.count * slot_bytes)});
  }
  for (const KvHalf half : {KvHalf::kKeys, KvHalf::kValues}) {
    for (int first = slots.first; first < slots.first + slots.count;) {
      const KvSlots run = RunFrom(slots, first, kRunBytes / row_bytes);
      const size_t size_bytes = run.count * row_bytes;
      halves->GatherHalf(run, half, dtype, payload);
      hasher.Add({payload, size_bytes});
      payload += size_bytes;
      first += run.count;
    }
  }
}

void HashAndScatter(std::span<const std::string_view> pieces, DType dtype, KvSlots slots,
                    KvStore& pool, ChunkHasher& hasher, std::string& scratch) {
  KvStore& store = PartWith(pool, slots);
  const int64_t slot_bytes = store.geometry().ShapeOf(slots.layer).SlotBytes(dtype),
                row_bytes = slot_bytes / 2;
  PieceReader reader(pieces, scratch);
  auto* const halves = dynamic_cast<KvHalves*>(&store);
  if (!halves || HasScales(dtype)) {
    const std::string_view payload = reader.Read(slots.count * slot_bytes);
    hasher.Add(payload);
    return store.Scatter(slots, dtype, payload.data());
  }
  for (const KvHalf half : {KvHalf::kKeys, KvHalf::kValues}) {
    for (int first = slots.first; first < slots.first + slots.count;) {
      // A run stops short of the end of a piece, so that only the strip across that end is copied.
      const int64_t max_bytes = std::min(kRunBytes, reader.num_contiguous());
      const KvSlots run = RunFrom(slots, first, max_bytes / row_bytes);
      const std::string_view bytes = reader.Read(run.count * row_bytes);
      hasher.Add(bytes);
      halves->ScatterHalf(run, half, dtype, bytes.data());
      first += run.count;
    }
  }
}

}  // namespace kvrelay
