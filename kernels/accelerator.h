#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace kvrelay {

struct AttentionSpec;
class CommunicatorFactory;
struct KvGeometry;

// Sizes are in bytes.
struct DeviceMemoryUse {
  int64_t total = 0;
  int64_t free = 0;
  int64_t ours = 0;        // Held by this process's back ends, not counting the driver's share.
  int num_processors = 0;  // Kernels need some scratch memory for each.
  // Without it, a KvStore takes the memory for all its page ids at once.
  bool has_virtual_memory = true;
};

// The best rates measured on a device, against which its kernels are judged.
struct DeviceCeilings {
  double flops = 0;  // Of a large product in bf16. A multiply-add counts as two.
  double read_bytes_per_s = 0;
  // From and to page-locked memory.
  double upload_bytes_per_s = 0;
  double download_bytes_per_s = 0;
};

// The extra interface of a Backend that has memory of its own, such as a GPU. It throws on failure,
// as a Backend does.
class Accelerator {
 public:
  virtual DeviceMemoryUse memory() const = 0;

  // Compares the attention kernels for such heads with the reference, and describes any fault. If
  // only a kernel that the device can do without is wrong, it is switched off instead.
  virtual std::optional<std::string> CheckAttention(const AttentionSpec& spec,
                                                    const KvGeometry& geometry) = 0;

  // Each measurement works on about `size_bytes`, which should be far more than the caches hold.
  virtual DeviceCeilings MeasureCeilings(int64_t size_bytes) = 0;

  // Loads the library that moves KV between devices.
  virtual std::unique_ptr<CommunicatorFactory> CreateCommunicatorFactory() = 0;

 protected:
  ~Accelerator() = default;
};

}  // namespace kvrelay
