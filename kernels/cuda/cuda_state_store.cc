#include "kernels/cuda/cuda_state_store.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/host_state_store.h"

namespace kvrelay::cuda {
namespace {

constexpr int64_t kStatePieceBytes = 1 << 20;  // A state goes to and from the host in such pieces.

// A few granules for each state need few calls of the driver, and waste little at its two ends.
int64_t StateGranuleBytes(uint64_t state_bytes) {
  return static_cast<int64_t>(std::bit_floor(state_bytes / 8));
}

}  // namespace

CudaStateStore::CudaStateStore(const RecurrentShape& shape, int num_layers, int num_states,
                               const Stream& compute)
    : CudaStore(StateStoreGeometry(shape, num_layers), num_states,
                {{.sheets_per_page = num_layers, .sheet_bytes = shape.size_bytes()}},
                StateGranuleBytes(num_layers * shape.size_bytes()), compute),
      layer_bytes_(shape.size_bytes()),
      state_bytes_(num_layers * layer_bytes_),
      bounce_(Memory::Pinned(std::min(layer_bytes_, kStatePieceBytes), compute)),
      side_(compute.device(), RoundUp(bounce_.size_bytes(), kAccessBytes)) {}

std::byte* CudaStateStore::Acquire(const KvSlots& slots, const Stream& stream) const {
  Require(slots.pages.subspan(slots.first, 1));
  MakeWait(stream);
  return AddressOf(slots.pages[slots.first], slots.layer);
}

void CudaStateStore::CopyPage(PageId from, PageId to) {
  if (from == to) return;
  Require(std::array{from, to});
  MakeWait(compute());
  compute().Copy(AddressOf(to, 0), AddressOf(from, 0), state_bytes_, cudaMemcpyDeviceToDevice);
  RecordEdit();
}

void CudaStateStore::Gather(const KvSlots& slots, DType /*dtype*/, void* host) const {
  const std::lock_guard lock(side_mutex_);
  const std::byte* const stored = Acquire(slots, side_.stream);
  for (int64_t done = 0; done < layer_bytes_; done += kStatePieceBytes) {
    const int64_t size_bytes = std::min(kStatePieceBytes, layer_bytes_ - done);
    side_.stream.Copy(bounce_.data(), stored + done, size_bytes, cudaMemcpyDeviceToHost);
    side_.stream.Wait();
    std::memcpy(static_cast<std::byte*>(host) + done, bounce_.data(), size_bytes);
  }
}

void CudaStateStore::Scatter(const KvSlots& slots, DType /*dtype*/, const void* host) {
  const std::lock_guard lock(side_mutex_);
  side_.uploader.Send<std::byte>(std::span(static_cast<const std::byte*>(host), layer_bytes_),
                                 Acquire(slots, side_.stream));
  RecordScatter(side_.stream);
}

void CudaStateStore::ExchangeStaged(const KvSlots& slots, DType dtype, Shard shard,
                                    std::byte* staged, bool gathers, SideStream& side) const {
  std::byte* const stored = Acquire(slots, side.stream);
  const auto copy = [&](const ShardPiece& piece) {
    std::byte* const inside = stored + piece.whole_offset;
    std::byte* const outside = staged + piece.shard_offset;
    side.stream.Copy(gathers ? outside : inside, gathers ? inside : outside, piece.size_bytes,
                     cudaMemcpyDeviceToDevice);
  };
  if (shard.count == 1) return copy({0, 0, layer_bytes_});
  ForEachPiece(geometry().ShapeOf(slots.layer), dtype, slots.count, shard, copy);
}

}  // namespace kvrelay::cuda
