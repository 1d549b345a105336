#include "kernels/host_address_space.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "kernels/mapped_memory.h"

namespace kvrelay {
namespace {

constexpr int64_t kSmallGranuleBytes = 16 << 10;

// The kernel gives memory at the first touch, so there is nothing to map.
class HostAddressSpace final : public AddressSpace {
 public:
  HostAddressSpace(int64_t size_bytes, int64_t granule_bytes)
      : granule_bytes_(granule_bytes),
        memory_((size_bytes + granule_bytes - 1) / granule_bytes * granule_bytes,
                MappedMemory::Use::kSparse) {
    if (granule_bytes < kHugePageBytes) madvise(data(), memory_.size_bytes(), MADV_NOHUGEPAGE);
  }

  std::byte* data() const override { return memory_.data(); }
  int64_t granule_bytes() const override { return granule_bytes_; }

  bool Map(int64_t /*granule*/) override { return true; }
  // Linux before 5.14 refuses this, and the first write then waits.
  void Warm(int64_t granule) override { Advise(granule, MADV_POPULATE_WRITE); }
  void Unmap(int64_t granule) override { Advise(granule, MADV_DONTNEED); }

 private:
  void Advise(int64_t granule, int advice) const {
    madvise(data() + granule * granule_bytes_, granule_bytes_, advice);
  }

  const int64_t granule_bytes_;
  const MappedMemory memory_;
};

}  // namespace

std::unique_ptr<AddressSpace> ReserveOnHost(int64_t size_bytes, bool is_scattered) {
  const bool is_huge = !is_scattered && size_bytes >= kHugePageBytes;
  return std::make_unique<HostAddressSpace>(
      size_bytes,
      is_huge ? kHugePageBytes : std::max<int64_t>(kSmallGranuleBytes, sysconf(_SC_PAGESIZE)));
}

}  // namespace kvrelay
