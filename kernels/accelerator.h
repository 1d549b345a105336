#pragma once

#include <cstdint>
#include <memory>

namespace kvrelay {

class CommunicatorFactory;

// In bytes.
struct DeviceMemoryUse {
  int64_t total = 0;
  int64_t free = 0;
  int64_t ours = 0;  // what this process's back ends hold, without the driver's own share
};

// The best that a device was seen to do, to judge its kernels by.
struct DeviceCeilings {
  double flops = 0;  // of a large product in bf16; a multiply-add counts as two
  double read_bytes_per_s = 0;
  // From and to page-locked memory.
  double upload_bytes_per_s = 0;
  double download_bytes_per_s = 0;
};

// What a Backend also is if its memory is not the host's. Failures throw, as a Backend's do.
class Accelerator {
 public:
  virtual DeviceMemoryUse memory() const = 0;

  // Each measurement works on about `size_bytes`, which should be far more than the caches hold.
  virtual DeviceCeilings MeasureCeilings(int64_t size_bytes) = 0;

  // Loads the library that moves KV between devices.
  virtual std::unique_ptr<CommunicatorFactory> LoadLinks() = 0;

 protected:
  ~Accelerator() = default;
};

}  // namespace kvrelay
