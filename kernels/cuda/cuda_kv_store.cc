#include "kernels/cuda/cuda_kv_store.h"

#include <cstring>
#include <type_traits>

namespace kvrelay::cuda {
namespace {

constexpr int64_t kPieceBytes = 2 << 20;
constexpr int64_t kScaleAlignment = 16;

int64_t LargestSlotBytes(const KvGeometry& geometry) {
  return std::max(geometry.SlotBytes(DType::kF32), geometry.SlotBytes(DType::kInt8));
}

}  // namespace

CudaKvStore::CudaKvStore(const KvGeometry& geometry, int num_pages, const Stream& compute)
    : geometry_(geometry),
      num_pages_(num_pages),
      layer_heads_(int64_t{2} * num_pages * geometry.page_size * geometry.num_heads),
      compute_(compute),
      transfer_(compute.device()),
      elements_(geometry.num_layers * layer_heads_ * geometry.head_dim * SizeOf(geometry.dtype)),
      scales_(geometry.num_layers * layer_heads_ * SizeOfScale(geometry.dtype)),
      written_(geometry.num_layers),
      piece_slots_(
          static_cast<int>(std::max<int64_t>(1, kPieceBytes / LargestSlotBytes(geometry)))),
      host_block_(piece_slots_ * LargestSlotBytes(geometry) + kScaleAlignment),
      device_block_(host_block_.size_bytes()) {}

KvLayer CudaKvStore::Layer(int layer) const {
  const int64_t first = layer * layer_heads_;
  const DType dtype = geometry_.dtype;
  return {
      {elements_.data() + first * geometry_.head_dim * SizeOf(dtype),
       dtype == DType::kInt8 ? scales_.data<float>() + first : nullptr, dtype, geometry_.head_dim},
      geometry_.num_heads,
      geometry_.page_size};
}

void CudaKvStore::CopyPage(PageId from, PageId to) {
  LaunchCopyPage(Layer(0), geometry_.num_layers, num_pages_, from, to, compute_);
  copied_.Record(compute_);
}

template <class Byte>
void CudaKvStore::Exchange(const KvSlots& slots, DType dtype, Byte* host) const {
  constexpr bool kGathers = !std::is_const_v<Byte>;
  const int64_t row_bytes = int64_t{geometry_.num_heads} * geometry_.head_dim * SizeOf(dtype);
  const int64_t scale_bytes = geometry_.num_heads * SizeOfScale(dtype);
  for (int done = 0; done < slots.count; done += piece_slots_) {
    const int count = std::min(piece_slots_, slots.count - done), first = slots.first + done;
    const int64_t scales_offset =
        (2 * count * row_bytes + kScaleAlignment - 1) / kScaleAlignment * kScaleAlignment;
    const int64_t size_bytes = scales_offset + 2 * count * scale_bytes;
    const auto move = [&](Byte* outside, int64_t offset, int64_t slot_bytes) {
      for (int half = 0; half < 2; ++half) {
        Byte* const theirs = outside + (int64_t{half} * slots.count + done) * slot_bytes;
        std::byte* const ours = host_block_.data() + offset + half * count * slot_bytes;
        if constexpr (kGathers) {
          std::memcpy(theirs, ours, count * slot_bytes);
        } else {
          std::memcpy(ours, theirs, count * slot_bytes);
        }
      }
    };
    const auto move_block = [&] {
      move(host, 0, row_bytes);
      move(host + 2 * slots.count * row_bytes, scales_offset, scale_bytes);
    };

    const int first_page = first / geometry_.page_size,
              last_page = (first + count - 1) / geometry_.page_size;
    const PageId* pages =
        pages_.Send(slots.pages.subspan(first_page, last_page + 1 - first_page), transfer_);
    const Heads block{device_block_.data(),
                      reinterpret_cast<float*>(device_block_.data() + scales_offset), dtype,
                      geometry_.head_dim};
    if (!kGathers) {
      move_block();
      transfer_.Copy(device_block_.data(), host_block_.data(), size_bytes, cudaMemcpyHostToDevice);
    }
    LaunchExchange(Layer(slots.layer), pages, first % geometry_.page_size, count, block, kGathers,
                   transfer_);
    if (kGathers)
      transfer_.Copy(host_block_.data(), device_block_.data(), size_bytes, cudaMemcpyDeviceToHost);
    transfer_.Wait();
    if (kGathers) move_block();
  }
}

void CudaKvStore::Gather(const KvSlots& slots, DType dtype, void* host) const {
  const std::lock_guard lock(mutex_);
  // Not for the whole compute stream, so that a layer can leave while the next is computed.
  written_[slots.layer].HoldUp(transfer_);
  copied_.HoldUp(transfer_);
  Exchange(slots, dtype, static_cast<std::byte*>(host));
}

void CudaKvStore::Scatter(const KvSlots& slots, DType dtype, const void* host) {
  const std::lock_guard lock(mutex_);
  // Queued work may still use these pages for whoever had them before.
  computed_.Record(compute_);
  computed_.HoldUp(transfer_);
  Exchange(slots, dtype, static_cast<const std::byte*>(host));
}

}  // namespace kvrelay::cuda
