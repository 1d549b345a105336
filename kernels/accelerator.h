#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace kvrelay {

struct AttentionSpec;
class Backend;
class Collectives;
class CommunicatorFactory;
struct KvGeometry;

// Sizes are in bytes.
struct DeviceMemoryUse {
  int64_t total = 0;
  int64_t free = 0;
  int64_t ours = 0;  // Held there by this process's back ends, not counting the driver's share.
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

  // Connects back ends of this one's kind, each on a device of its own, and returns each one's end.
  // The ends must outlive the graphs that they are captured in.
  virtual std::vector<std::unique_ptr<Collectives>> JoinRanks(std::span<Backend* const> ranks) = 0;

 protected:
  ~Accelerator() = default;
};

}  // namespace kvrelay
