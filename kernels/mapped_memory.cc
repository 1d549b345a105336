#include "kernels/mapped_memory.h"

#include <sys/mman.h>

#include <new>

namespace kvrelay {

MappedMemory::MappedMemory(int64_t size_bytes, Use use)
    : size_bytes_(size_bytes), mapping_bytes_(size_bytes + kHugePageBytes) {
  if (size_bytes < 0) throw std::bad_alloc();
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (use == Use::kSparse ? MAP_NORESERVE : 0);
  mapping_ = mmap(nullptr, mapping_bytes_, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  const size_t skipped = -reinterpret_cast<uintptr_t>(mapping_) % kHugePageBytes;
  data_ = static_cast<std::byte*>(mapping_) + skipped;

  // Only the part that fills whole huge pages asks for them, so that the remainder wastes no
  // memory. Both calls are only advice, so their errors are ignored.
  const size_t whole_bytes = size_bytes / kHugePageBytes * kHugePageBytes;
  madvise(data_, whole_bytes, MADV_HUGEPAGE);
  madvise(data_ + whole_bytes, mapping_bytes_ - skipped - whole_bytes, MADV_NOHUGEPAGE);
}

MappedMemory::~MappedMemory() { munmap(mapping_, mapping_bytes_); }

}  // namespace kvrelay
