// The safetensors format: a 64-bit length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "common/format/shape.h"
#include "kernels/dtype.h"

namespace kvrelay {

// The safetensors format sets this limit.
inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;

// The bytes of one element, or 0 for an unknown type.
int ElementSize(std::string_view dtype);

struct Tensor {
  std::string dtype;  // As the format spells it, such as "BF16" or "I32".
  Shape shape;
  std::string_view bytes;  // Row-major, little-endian and at any alignment.

  // Nullopt for integers and for the floats that no kernel reads.
  std::optional<DType> FloatType() const;

  // Equal in type, shape and contents.
  bool operator==(const Tensor&) const = default;
};

struct Safetensors {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

// A clone without Git LFS has a few lines of text in place of each weights file.
absl::Status CheckNotLfsPointer(std::string_view file);

// Reads and validates the header of `file`, into which the tensors point. Each tensor has as many
// bytes as its type and shape need, and together they cover the rest of the file exactly once.
absl::StatusOr<Safetensors> ParseSafetensors(std::string_view file);

}  // namespace kvrelay
