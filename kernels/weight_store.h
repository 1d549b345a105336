#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace kvrelay {

// All that the bytes of a packed matrix depend on.
struct PackingRecipe {
  std::string layout;
  std::vector<std::span<const std::byte>> sources;
  int64_t size_bytes = 0;  // of the result
};

// Holds packed weights for a back end on the host, in place of the process's own memory.
class WeightStore {
 public:
  using Sink = std::function<void(std::span<const std::byte> piece)>;
  // Hands all of a matrix's bytes to the sink, in order.
  using Packer = std::function<void(const Sink& sink)>;

  virtual ~WeightStore() = default;

  // The bytes, aligned to a cache line; they may outlive the keeper. Calls `pack` unless it has
  // them already. Throws std::runtime_error, whose text names the cause.
  virtual std::shared_ptr<const std::byte> Keep(const PackingRecipe& recipe,
                                                const Packer& pack) = 0;

  // To be called after reading `bytes`, which Keep() returned, and before using what came of them.
  // Does not return if they have changed.
  virtual void CheckUnchanged(const std::byte* /*bytes*/) {}
};

}  // namespace kvrelay
