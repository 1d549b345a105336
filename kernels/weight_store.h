#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace kvrelay {

// Everything that the bytes of a packed matrix depend on, which identifies it in a WeightStore.
struct PackingRecipe {
  std::string layout;
  std::vector<std::span<const std::byte>> sources;
  int64_t size_bytes = 0;  // The size of the packed matrix.
};

// Holds packed weights for a back end on the host, in place of the process's own memory.
class WeightStore {
 public:
  using Sink = std::function<void(std::span<const std::byte> piece)>;
  // Hands all of a matrix's bytes to the sink, in order.
  using Packer = std::function<void(const Sink& sink)>;

  virtual ~WeightStore() = default;

  // Returns the packed bytes, aligned to a cache line. They may outlive the store. Calls `pack`
  // unless the store has them already. Throws std::runtime_error, whose text names the cause.
  virtual std::shared_ptr<const std::byte> GetOrPack(const PackingRecipe& recipe,
                                                     const Packer& pack) = 0;

  // Call this after reading `bytes`, which GetOrPack() returned, and before using the result. It
  // ends the process if they have changed.
  virtual void CheckUnchanged(const std::byte* /*bytes*/) {}
};

}  // namespace kvrelay
