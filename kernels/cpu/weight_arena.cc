#include "kernels/cpu/weight_arena.h"

#include <algorithm>

#include "kernels/cpu/affinity.h"
#include "kernels/cpu/scratch.h"
#include "kernels/mapped_memory.h"

namespace kvrelay {
namespace {

// A shared slab takes a descriptor, so slabs grow with the model. A process holds a second copy of
// one slab while it loads, so none is more than a fraction of the model.
constexpr int64_t kMinSlabBytes = int64_t{64} << 20;
constexpr int kSlabGrowthDivisor = 4;

// Decoding is bound by memory bandwidth, so a worker on other nodes keeps a copy near itself.
std::string SlabNameForOurNodes() {
  std::string name = "kvrelay-weights";
  for (const int node : NodesOf(AllowedCpus())) name += "-" + std::to_string(node);
  return name;
}

}  // namespace

WeightArena::WeightArena(ThreadPool& pool, bool is_shared)
    : pool_(pool),
      shared_name_(is_shared && SharedSlab::IsSupported() ? SlabNameForOurNodes() : "") {}

std::shared_ptr<std::byte> WeightArena::Allocate(int64_t size_bytes) {
  size_bytes = (size_bytes + kCacheLineBytes - 1) / kCacheLineBytes * kCacheLineBytes;
  std::shared_ptr<std::byte> slab = slab_.lock();
  const std::shared_ptr<SharedSlab> shared = shared_slab_.lock();
  if (!slab || used_bytes_ + size_bytes > capacity_bytes_ ||
      (shared && !shared->Grow(used_bytes_ + size_bytes, pool_))) {
    FinishSlab();
    slab = StartSlab(size_bytes);
    slab_ = slab;
  }
  std::byte* const data = slab.get() + used_bytes_;
  used_bytes_ += size_bytes;
  model_bytes_ += size_bytes;
  return {slab, data};
}

void WeightArena::FinishModel() {
  FinishSlab();
  model_bytes_ = 0;
}

std::shared_ptr<std::byte> WeightArena::StartSlab(int64_t size_bytes) {
  capacity_bytes_ = std::max({size_bytes, kMinSlabBytes, model_bytes_ / kSlabGrowthDivisor});
  if (!shared_name_.empty()) {
    const std::shared_ptr<SharedSlab> shared = SharedSlab::Create(shared_name_, capacity_bytes_);
    if (shared && shared->Grow(size_bytes, pool_)) {
      shared_slab_ = shared;
      return {shared, shared->data()};
    }
  }
  const auto memory = std::make_shared<MappedMemory>(capacity_bytes_, MappedMemory::Use::kDense);
  return {memory, memory->data()};
}

void WeightArena::FinishSlab() {
  const std::shared_ptr<SharedSlab> shared = shared_slab_.lock();
  slab_.reset();
  shared_slab_.reset();
  used_bytes_ = 0;
  if (shared) shared->Share();
}

}  // namespace kvrelay
