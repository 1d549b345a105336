#include "kernels/cuda/cuda_store.h"

#include "kernels/cuda/device_address_space.h"

namespace kvrelay::cuda {

CudaStore::CudaStore(const KvGeometry& geometry, int num_pages,
                     const std::vector<SheetArray>& arrays, int64_t wanted_granule_bytes,
                     const Stream& compute)
    : geometry_(geometry),
      num_pages_(num_pages),
      compute_(compute),
      memory_(ReserveOnDevice(arrays.back().End(geometry.layout.NumIds(num_pages)),
                              wanted_granule_bytes, compute),
              arrays, geometry.layout.NumIds(num_pages)) {}

void CudaStore::Discard(std::span<const PageId> pages) {
  // Unmapping does not wait for the work that is queued.
  compute_.Wait();
  scattered_.Wait();
  memory_.Discard(pages);
}

void CudaStore::MakeWait(const Stream& stream) const {
  edited_.MakeWait(stream);
  scattered_.MakeWait(stream);
}

}  // namespace kvrelay::cuda
