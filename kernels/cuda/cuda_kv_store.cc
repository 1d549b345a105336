#include "kernels/cuda/cuda_kv_store.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "kernels/kv_rewrite.h"

namespace kvrelay::cuda {
namespace {

constexpr int64_t kChunkBytes = 1 << 20;  // of a hand-off
constexpr int64_t kMinStagingBuffers = 3;
constexpr int64_t kMaxStagingBuffers = 48;
constexpr int64_t kMaxEditBytes = 64 << 20;
constexpr int64_t kMaxGranuleBytes = 32 << 20;

// A run of bytes that is contiguous both in a SlotBlock and on the host.
struct Part {
  std::byte* device;
  int64_t host_offset;
  int64_t size_bytes;
};

// Some slots of a gather or a scatter.
struct Piece {
  KvSlots slots;
  SlotBlock block;
  std::array<Part, 4> parts;  // keys, values, and the scales of each
};

// As many slots of `all`, from its slot `done` on, as fit `memory`.
Piece NextPiece(const KvGeometry& geometry, const KvSlots& all, int done, DType dtype,
                const Memory& memory) {
  const int64_t capacity = (memory.size_bytes() - kAccessBytes) / geometry.SlotBytes(dtype);
  const int count = static_cast<int>(std::min<int64_t>(capacity, all.count - done));
  Piece piece{{all.pages, all.layer, all.first + done, count},
              SlotBlock::At(memory.data(), geometry, dtype, count)};
  const int64_t row_bytes = int64_t{geometry.num_heads} * geometry.head_dim * SizeOf(dtype);
  const int64_t scale_bytes = geometry.num_heads * SizeOfScale(dtype);
  auto* const scales = reinterpret_cast<std::byte*>(piece.block.heads.scales);
  for (int64_t half = 0; half < 2; ++half) {
    const int64_t row = half * all.count + done;
    piece.parts[half] = {memory.data() + half * count * row_bytes, row * row_bytes,
                         count * row_bytes};
    piece.parts[2 + half] = {scales + half * count * scale_bytes,
                             2 * row_bytes * all.count + row * scale_bytes, count * scale_bytes};
  }
  return piece;
}

std::vector<SlotEdit> SlotEditsOf(const KvRewrite& rewrite) {
  std::vector<SlotEdit> slots;
  auto rotation = rewrite.rotations.begin() + rewrite.num_given;
  for (const SlotMove& move : rewrite.moves) {
    for (int i = 0; i < move.count; ++i) {
      const KeyRotation own = move.rotates ? *rotation++ : KeyRotation{};
      slots.push_back({move.from + i, move.to + i, own.from_position, own.to_position});
    }
  }
  return slots;
}

int64_t HeadsInSheet(const KvGeometry& geometry) {
  return int64_t{2} * geometry.page_size * geometry.num_heads;
}

// A sheet is one layer of a page, and has `head_bytes` for each of its heads.
SheetArray SheetsOf(const KvGeometry& geometry, int num_pages, int64_t head_bytes, int64_t offset) {
  const PoolLayout& layout = geometry.layout;
  const bool page_is_outer = layout.has_extents() && !layout.is_by_layer;
  return {RoundUp(offset, kAccessBytes), page_is_outer ? 1 : layout.NumIds(num_pages),
          geometry.num_layers, HeadsInSheet(geometry) * head_bytes};
}

SheetArray ElementSheets(const KvGeometry& geometry, int num_pages) {
  return SheetsOf(geometry, num_pages, geometry.head_dim * SizeOf(geometry.dtype), 0);
}

SheetArray ScaleSheets(const KvGeometry& geometry, int num_pages) {
  return SheetsOf(geometry, num_pages, SizeOfScale(geometry.dtype),
                  ElementSheets(geometry, num_pages).End(geometry.layout.NumIds(num_pages)));
}

// Larger granules need fewer calls of the driver. A new page needs a granule
// in every layer, so that much is kept to 1/32 of the pool. Extents are sparse, and get the
// smallest.
int64_t GranuleBytes(const KvGeometry& geometry, int num_pages) {
  if (geometry.layout.has_extents()) return 0;
  const uint64_t layer_bytes = num_pages * geometry.PageBytes() / geometry.num_layers;
  return std::min(kMaxGranuleBytes, static_cast<int64_t>(std::bit_floor(layer_bytes / 32)));
}

}  // namespace

CudaKvStore::CudaKvStore(const KvGeometry& geometry, int num_pages, const Stream& compute,
                         Uploader& uploader)
    : CudaStore(geometry, num_pages,
                {ElementSheets(geometry, num_pages), ScaleSheets(geometry, num_pages)},
                GranuleBytes(geometry, num_pages), compute),
      elements_(ElementSheets(geometry, num_pages)),
      scales_(ScaleSheets(geometry, num_pages)),
      uploader_(uploader),
      edit_scratch_(Memory::OnDevice(
          std::clamp(num_pages * geometry.PageBytes() / 32, kChunkBytes, kMaxEditBytes), compute)),
      staging_(static_cast<int>(std::clamp(num_pages * geometry.PageBytes() / kChunkBytes,
                                           kMinStagingBuffers, kMaxStagingBuffers)),
               kChunkBytes, compute),
      block_(Memory::OnDevice(std::max({kChunkBytes, geometry.SlotBytes(DType::kF32),
                                        geometry.SlotBytes(DType::kInt8)}) +
                                  kAccessBytes,
                              compute)),
      bounce_(Memory::Pinned(block_.size_bytes(), compute)),
      side_(compute.device(), kChunkBytes) {}

KvLayer CudaKvStore::Layer(int layer) const {
  auto* const scales = reinterpret_cast<float*>(data() + scales_.OffsetOf(0, layer));
  return {{data() + elements_.OffsetOf(0, layer), HasScales(geometry().dtype) ? scales : nullptr,
           geometry().dtype, geometry().head_dim},
          geometry().num_heads,
          geometry().page_size,
          elements_.group_pages == 1 ? geometry().num_layers : 1};
}

int64_t CudaKvStore::StagedBytes(int num_slots, DType dtype, int num_shards) const {
  return SlotBlock::Room(GeometryOfShard(geometry(), num_shards), dtype, num_slots);
}

void CudaKvStore::ExchangeStaged(const KvSlots& slots, DType dtype, Shard shard, std::byte* staged,
                                 bool gathers, SideStream& side) const {
  Exchange(slots, shard.FirstOf(geometry().num_heads),
           SlotBlock::At(staged, GeometryOfShard(geometry(), shard.count), dtype, slots.count),
           gathers, side);
}

void CudaKvStore::Exchange(const KvSlots& slots, int first_head, const SlotBlock& block,
                           bool gathers, SideStream& side) const {
  Require(slots.TouchedPages(geometry().page_size));
  MakeWait(side.stream);
  const int max_count = (SideStream::kMaxPages - 1) * geometry().page_size;
  for (int done = 0; done < slots.count; done += max_count) {
    const KvSlots some{slots.pages, slots.layer, slots.first + done,
                       std::min(max_count, slots.count - done)};
    LaunchExchange(
        {Layer(slots.layer),
         side.uploader.Send(some.TouchedPages(geometry().page_size), side.pages.data<PageId>()),
         some.first % geometry().page_size, some.count, block, done, gathers, first_head},
        side.stream);
  }
}

void CudaKvStore::Gather(const KvSlots& slots, DType dtype, void* host) const {
  auto* const target = static_cast<std::byte*>(host);
  const bool is_pinned = staging_.Holds(host);
  const auto bounced = [&](const Part& part) {
    return bounce_.data() + (part.device - block_.data());
  };
  for (int done = 0; done < slots.count;) {
    const std::lock_guard lock(side_mutex_);
    const Piece piece = NextPiece(geometry(), slots, done, dtype, block_);
    Exchange(piece.slots, /*first_head=*/0, piece.block, /*gathers=*/true, side_);
    for (const Part& part : piece.parts) {
      side_.stream.Copy(is_pinned ? target + part.host_offset : bounced(part), part.device,
                        part.size_bytes, cudaMemcpyDeviceToHost);
    }
    side_.stream.Wait();
    for (const Part& part : piece.parts) {
      if (!is_pinned) std::memcpy(target + part.host_offset, bounced(part), part.size_bytes);
    }
    done += piece.slots.count;
  }
}

void CudaKvStore::Scatter(const KvSlots& slots, DType dtype, const void* host) {
  for (int done = 0; done < slots.count;) {
    const std::lock_guard lock(side_mutex_);
    const Piece piece = NextPiece(geometry(), slots, done, dtype, block_);
    for (const Part& part : piece.parts) {
      side_.uploader.Send<std::byte>(
          std::span(static_cast<const std::byte*>(host) + part.host_offset, part.size_bytes),
          part.device);
    }
    Exchange(piece.slots, /*first_head=*/0, piece.block, /*gathers=*/false, side_);
    RecordScatter(side_.stream);
    done += piece.slots.count;
  }
}

void CudaKvStore::CopyPage(PageId from, PageId to) {
  Require(std::array{from, to});
  MakeWait(compute());
  LaunchCopyPage(Layer(0), geometry().num_layers, elements_.group_pages * HeadsInSheet(geometry()),
                 from, to, compute());
  RecordEdit();
}

void CudaKvStore::Rewrite(const KvRewrite& rewrite) {
  const std::vector<SlotEdit> slots = SlotEditsOf(rewrite);
  const AttentionSpec& attention = rewrite.attention;
  const int count = std::ssize(slots);
  const int64_t block_bytes = SlotBlock::Room(geometry(), geometry().dtype, count);
  size_t list_bytes = std::span(slots).size_bytes() + rewrite.old_pages.size_bytes() +
                      rewrite.new_pages.size_bytes();
  for (const RopeSpec& rope : attention.ropes) list_bytes += rope.size() * sizeof(float);
  if (block_bytes + static_cast<int64_t>(list_bytes) > edit_scratch_.size_bytes())
    return KvStore::Rewrite(rewrite);

  Require(rewrite.old_pages);
  Require(rewrite.new_pages);
  std::byte* next = edit_scratch_.data() + block_bytes;
  const auto send = [&]<typename T>(std::span<const T> list) {
    return uploader_.Send(list,
                          reinterpret_cast<T*>(std::exchange(next, next + list.size_bytes())));
  };
  EditView edit{.old_pages = send(rewrite.old_pages),
                .new_pages = send(rewrite.new_pages),
                .slots = send(std::span(slots)),
                .block = SlotBlock::At(edit_scratch_.data(), geometry(), geometry().dtype, count)};
  std::vector<RopeView> ropes;
  ropes.reserve(attention.ropes.size());
  for (const RopeSpec& rope : attention.ropes) {
    ropes.push_back(RopeView::Of(rope, send(std::span(rope.frequencies))));
  }
  MakeWait(compute());
  for (int layer = 0; layer < geometry().num_layers; ++layer) {
    edit.layer = Layer(layer);
    edit.rope = ropes[attention.RopeIndexOf(layer)];
    LaunchEdit(edit, compute());
  }
  RecordEdit();

  // The given slots are on the host anyway, so the default implementation writes them.
  KvRewrite given = rewrite;
  given.moves = {};
  given.rotations = rewrite.rotations.first(rewrite.num_given);
  KvStore::Rewrite(given);
}

}  // namespace kvrelay::cuda
