// Brings a block's KV from the pages into shared memory, a tile of slots at a time.
#pragma once

#include "kernels/cuda/attention_parts.h"

namespace kvrelay::cuda {

inline constexpr int kPanelDims = 64;

// The type in which the tensor cores get a cache's elements, after any scale has been applied. int8
// needs the precision of f16. fp8 does not, and takes bf16 for its range.
template <typename Stored>
using OperandOf =
    std::conditional_t<std::is_same_v<Stored, int8_t>, __half,
                       std::conditional_t<std::is_same_v<Stored, Fp8>, __nv_bfloat16, Stored>>;

// The keys or the values of one KV head, in the layout that PTX calls the 128-byte swizzle: panels
// of 64 dimensions, in which each slot's eight groups of 16 bytes are permuted. The same dimensions
// of eight neighbouring slots then lie in different banks.
template <typename T, int kDim, int kSlots>
struct KvSheet {
  T elements[kSlots * RoundUp(kDim, kPanelDims)];

  // The place of an element before the permutation.
  __device__ static unsigned Index(unsigned slot, unsigned d) {
    return (d / kPanelDims * kSlots + slot) * kPanelDims + d % kPanelDims;
  }
  // `d` is a multiple of eight. Adding an Index() of whole panels and of eight slots to the result
  // gives another element's address, which the compiler would not see for itself.
  // `step` is added to `d`, with which it must share no bit. If it is a constant within a panel,
  // addresses that differ only in it share most of their instructions.
  __device__ T* At(unsigned slot, unsigned d, unsigned step = 0) {
    return elements + (Index(slot, d) ^ (slot % 8 * kEight) ^ step);
  }
};

template <typename T, int kDim, int kSlots>
struct KvTile {
  KvSheet<T, kDim, kSlots> keys;
  KvSheet<T, kDim, kSlots> values;
};

// One tile is in use while the next two arrive.
inline constexpr int kNumTiles = 3;

// The tile in shared memory that holds the slots from `first` on.
template <typename T, int kDim, int kSlots>
__device__ KvTile<T, kDim, kSlots>& SharedTile(unsigned first) {
  return SharedMemory<KvTile<T, kDim, kSlots>>()[first / kSlots % kNumTiles];
}

// All kThreads of the block use it in step, eight to a slot.
template <typename Stored, int kDim, int kSlots, int kThreads>
class KvTileReader {
 public:
  using T = OperandOf<Stored>;

  __device__ KvTileReader(const AttentionView& view, const BlockShare& share)
      : first_page_(view.rows[share.first_row].first_page) {
    LookUpPages(view, share, share.first_slot);
  }

  // Starts to copy the slots from `first` on as one group of copies. Slots past the end become
  // zero. Tiles must be fetched in order.
  __device__ void Fetch(const AttentionView& view, const BlockShare& share, int first) {
    if (first < share.end_slot) {
      KvTile<T, kDim, kSlots>& tile = SharedTile<T, kDim, kSlots>(first);
      const KvLayer& kv = view.kv;
      const uint32_t sheet_heads = kv.page_size * kv.num_heads;
      const uint32_t page_heads = 2 * sheet_heads * kv.page_stride;
      KVRELAY_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int slot = SlotToRead(share, first, pass);
        const int within = slot - view.page_size.Divide(slot) * kv.page_size;
        const uint32_t head = within * kv.num_heads + share.kv_head;
        const uint64_t page = static_cast<uint32_t>(pages_[pass]), key = page * page_heads + head;
        // In units of eight elements, all but the page's term fits in 32 bits, for any page of
        // under 32 GiB. That takes far fewer instructions than an address made from `key`.
        const Group* const group = reinterpret_cast<const Group*>(kv.heads.elements) +
                                   (page * (page_heads * kGroups) + (head * kGroups + OwnGroup()));
        const bool exists = first + OwnSlot(pass) < share.end_slot;
        FetchHead(group, kv.heads, key, exists, pass, tile.keys);
        FetchHead(group + sheet_heads * kGroups, kv.heads, key + sheet_heads, exists, pass,
                  tile.values);
      }
      LookUpPages(view, share, first + kSlots);
    }
    CommitCopies();
  }

 private:
  using Group = Pack<Stored, kEight>;

  static constexpr int kGroups = kDim / kEight;  // In a head.
  static constexpr bool kHasScales = !std::is_same_v<Stored, T>;
  static constexpr int kTeam = kPanelDims / kEight;
  static constexpr int kPassSlots = kThreads / kTeam;
  static constexpr int kPasses = kSlots / kPassSlots;
  static_assert(kPassSlots % 8 == 0);  // As KvSheet::At() requires of what is added to it.

  __device__ static int OwnGroup() { return threadIdx.x % kTeam; }
  __device__ static int OwnSlot(int pass) { return pass * kPassSlots + Thread() / kTeam; }
  __device__ static int SlotToRead(const BlockShare& share, int first, int pass) {
    return Min(first + OwnSlot(pass), share.end_slot - 1);
  }

  // This runs a tile ahead, so that no copy waits for the page table.
  __device__ void LookUpPages(const AttentionView& view, const BlockShare& share, int first) {
    KVRELAY_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      pages_[pass] = DevicePages{
          view.pages, first_page_}[view.page_size.Divide(SlotToRead(share, first, pass))];
    }
  }

  // `group` is this thread's first in the head with that index.
  __device__ static void FetchHead(const Group* group, const Heads& heads, int64_t index,
                                   bool exists, int pass, KvSheet<T, kDim, kSlots>& sheet) {
    const int own = OwnGroup() * kEight;
    KVRELAY_UNROLL
    for (int d = 0; d < kDim; d += kPanelDims) {
      T* const to = sheet.At(OwnSlot(0), own) + sheet.Index(pass * kPassSlots, d);
      if constexpr (kHasScales) {
        // Without a branch, the compiler can start a tile's loads together.
        const auto codes = Load<Group>(d + own < kDim ? group + d / kEight : group);
        Store(Widened(codes, heads.scales[index], exists), to);
      } else if (d + own < kDim) {
        CopyAsync(to, group + d / kEight, exists);
      }
    }
  }

  __device__ static uint4 Widened(const Group& codes, float scale, bool exists) {
    // The largest element becomes what Narrow() would make it.
    if constexpr (std::is_same_v<T, __half>) {
      if (LargestCode(DType::kInt8) * scale >= kF16Overflow) scale = NAN;
    } else {
      constexpr float kLargestScale = kLargestBf16 / LargestCode(DType::kFp8);
      if (scale > kLargestScale) scale = kLargestScale;
    }
    const Eight values = ValuesOf(codes) * (exists ? scale : 0);
    const auto pair = [&](int i) { return RoundPair<T>(values.at[i], values.at[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  const int first_page_;
  PageId pages_[kPasses];
};

template <typename Stored, int kDim>
struct TensorShape {};

// If `head_dim` is among kDims, calls `launch` with the TensorShape of that cache, and otherwise
// returns false. An f32 cache is not served, because the tensor cores would
// round it.
template <int... kDims, typename Launcher>
bool WithTensorShape(int head_dim, DType dtype, Launcher launch) {
  const auto among = [&]<typename T>(T) {
    return ((head_dim == kDims && (launch(TensorShape<T, kDims>()), true)) || ...);
  };
  if (dtype == DType::kBF16) return among(__nv_bfloat16());
  if (dtype == DType::kF16) return among(__half());
  if (dtype == DType::kFp8) return among(Fp8());
  return dtype == DType::kInt8 && among(int8_t());
}

}  // namespace kvrelay::cuda
