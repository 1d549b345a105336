// Brings a block's KV from the pages into shared memory, a tile of slots at a time.
#pragma once

#include "kernels/cuda/attention_parts.h"

namespace kvrelay::cuda {

inline constexpr int kPanelDims = 64;

// The type in which the tensor cores get a cache's elements.
template <typename Stored>
using OperandOf = std::conditional_t<std::is_same_v<Stored, int8_t>, __half, Stored>;

// The keys or the values of one KV head, in the layout that PTX calls the 128-byte swizzle: panels
// of 64 dimensions, in which each slot's eight groups of 16 bytes are permuted. The same dimensions
// of eight neighbouring slots then lie in different banks.
template <typename T, int kDim, int kSlots>
struct KvSheet {
  T elements[kSlots * RoundUp(kDim, kPanelDims)];

  // The place of an element before the permutation.
  __device__ static int Index(int slot, int d) {
    return (d / kPanelDims * kSlots + slot) * kPanelDims + d % kPanelDims;
  }
  // `d` is a multiple of eight. Adding an Index() of whole panels and of eight slots to the result
  // gives another element's address, which the compiler would not see for itself.
  __device__ T* At(int slot, int d) { return elements + (Index(slot, d) ^ (slot % 8 * kEight)); }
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
      const int sheet_heads = kv.page_size * kv.num_heads;
      KVRELAY_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int own = OwnSlot(pass), slot = SlotToRead(share, first, pass);
        const int within = slot - view.page_size.Divide(slot) * kv.page_size;
        const int64_t key = int64_t{pages_[pass]} * (2 * sheet_heads * kv.page_stride) +
                            (within * kv.num_heads + share.kv_head);
        const bool exists = first + own < share.end_slot;
        FetchHead(kv.heads, key, exists, own, tile.keys);
        FetchHead(kv.heads, key + sheet_heads, exists, own, tile.values);
      }
      LookUpPages(view, share, first + kSlots);
    }
    CommitCopies();
  }

 private:
  static constexpr int kTeam = kPanelDims / kEight;
  static constexpr int kPasses = kSlots * kTeam / kThreads;

  __device__ static int OwnSlot(int pass) { return pass * (kThreads / kTeam) + Thread() / kTeam; }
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

  __device__ static void FetchHead(const Heads& heads, int64_t index, bool exists, int slot,
                                   KvSheet<T, kDim, kSlots>& sheet) {
    const int own = Thread() % kTeam * kEight;
    const Stored* const head = reinterpret_cast<const Stored*>(heads.elements) + index * kDim;
    KVRELAY_UNROLL
    for (int d = 0; d < kDim; d += kPanelDims) {
      T* const to = sheet.At(slot, own) + sheet.Index(0, d);
      if constexpr (std::is_same_v<Stored, int8_t>) {
        // Without a branch, the compiler can start a tile's loads together.
        const auto integers = Load<Pack<int8_t, kEight>>(head + Min(d + own, kDim - kEight));
        Store(Widened(integers, heads.scales[index], exists), to);
      } else if (d + own < kDim) {
        CopyAsync(to, head + d + own, exists);
      }
    }
  }

  __device__ static uint4 Widened(const Pack<int8_t, kEight>& integers, float scale, bool exists) {
    if (127 * scale >= kF16Overflow) scale = NAN;  // As Narrow() would make the largest element.
    if (!exists) scale = 0;
    const auto pair = [&](int i) {
      return RoundPair<T>(integers.at[i] * scale, integers.at[i + 1] * scale);
    };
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
  return dtype == DType::kInt8 && among(int8_t());
}

}  // namespace kvrelay::cuda
