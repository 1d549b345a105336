#include "kernels/cuda/device_address_space.h"

#include <cuda.h>

#include <algorithm>
#include <new>
#include <stdexcept>
#include <string>
#include <unordered_set>

#include "kernels/cuda/shared_library.h"

namespace kvrelay::cuda {
namespace {

struct Driver {
  const SharedLibrary file{"libcuda.so.1", "cuMemAddressReserve"};
  KVRELAY_IMPORT(get_attribute, cuDeviceGetAttribute);
  KVRELAY_IMPORT(get_granularity, cuMemGetAllocationGranularity);
  KVRELAY_IMPORT(reserve, cuMemAddressReserve);
  KVRELAY_IMPORT(free, cuMemAddressFree);
  KVRELAY_IMPORT(create, cuMemCreate);
  KVRELAY_IMPORT(release, cuMemRelease);
  KVRELAY_IMPORT(map, cuMemMap);
  KVRELAY_IMPORT(unmap, cuMemUnmap);
  KVRELAY_IMPORT(set_access, cuMemSetAccess);
};

void CheckDriver(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
  throw std::runtime_error(std::string(call) + " failed with error " + std::to_string(result));
}

// Each granule is an allocation of its own, as a mapping can only be undone whole.
class VirtualSpace final : public AddressSpace {
 public:
  VirtualSpace(const Driver& driver, int64_t size_bytes, int64_t wanted_granule_bytes, int device)
      : driver_(driver), device_(device) {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties_.location.id = device;
    CheckDriver(
        driver.get_granularity(&granule_bytes_, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
        "cuMemGetAllocationGranularity");
    granule_bytes_ *= std::max<int64_t>(1, wanted_granule_bytes / granule_bytes());
    size_bytes_ = RoundUp(std::max<int64_t>(size_bytes, 1), granule_bytes());
    CheckDriver(driver.reserve(&start_, size_bytes_, /*alignment=*/0, /*addr=*/0, /*flags=*/0),
                "cuMemAddressReserve");
  }

  ~VirtualSpace() override {
    while (!mapped_.empty()) Unmap(*mapped_.begin());
    driver_.free(start_, size_bytes_);
  }

  std::byte* data() const override { return reinterpret_cast<std::byte*>(start_); }
  int64_t granule_bytes() const override { return static_cast<int64_t>(granule_bytes_); }

  // A failure of any kind counts as a lack of memory: if the device itself has failed, its next op
  // reports that.
  bool Map(int64_t granule) override {
    cudaSetDevice(device_);
    CUmemGenericAllocationHandle memory = 0;
    if (driver_.create(&memory, granule_bytes_, &properties_, 0) != CUDA_SUCCESS) return false;
    const CUdeviceptr address = AddressOf(granule);
    const bool is_mapped = driver_.map(address, granule_bytes_, 0, memory, 0) == CUDA_SUCCESS;
    driver_.release(memory);  // the mapping keeps it
    if (!is_mapped) return false;
    mapped_.insert(granule);
    Memory::TotalOn(device_) += granule_bytes();

    const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (driver_.set_access(address, granule_bytes_, &access, 1) == CUDA_SUCCESS) return true;
    Unmap(granule);
    return false;
  }

  void Unmap(int64_t granule) override {
    cudaSetDevice(device_);
    driver_.unmap(AddressOf(granule), granule_bytes_);
    mapped_.erase(granule);
    Memory::TotalOn(device_) -= granule_bytes();
  }

 private:
  CUdeviceptr AddressOf(int64_t granule) const { return start_ + granule * granule_bytes_; }

  const Driver& driver_;
  const int device_;
  CUmemAllocationProp properties_{};
  size_t granule_bytes_ = 0;
  size_t size_bytes_ = 0;
  CUdeviceptr start_ = 0;
  std::unordered_set<int64_t> mapped_;
};

class WholeSpace final : public AddressSpace {
 public:
  explicit WholeSpace(Memory memory) : memory_(std::move(memory)) {}

  std::byte* data() const override { return memory_.data(); }
  int64_t granule_bytes() const override { return std::max<int64_t>(memory_.size_bytes(), 1); }
  bool Map(int64_t /*granule*/) override { return true; }
  void Unmap(int64_t /*granule*/) override {}

 private:
  const Memory memory_;
};

const Driver& TheDriver() {
  static const Driver kDriver;
  return kDriver;
}

}  // namespace

bool HasVirtualMemory(const Stream& stream) {
  stream.Bind();
  int is_supported = 0;
  CheckDriver(
      TheDriver().get_attribute(
          &is_supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, stream.device()),
      "cuDeviceGetAttribute");
  return is_supported != 0;
}

std::unique_ptr<AddressSpace> ReserveOnDevice(int64_t size_bytes, int64_t wanted_granule_bytes,
                                              const Stream& stream) {
  if (HasVirtualMemory(stream)) {
    return std::make_unique<VirtualSpace>(TheDriver(), size_bytes, wanted_granule_bytes,
                                          stream.device());
  }
  return std::make_unique<WholeSpace>(Memory::OnDevice(size_bytes, stream));
}

}  // namespace kvrelay::cuda
