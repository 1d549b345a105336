// The types of a GGUF file's tensors, and the reading of their blocks.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "kernels/dtype.h"
#include "kernels/quantized.h"

namespace kvrelay::gguf {

// A row is a series of units, each of which is a float or one superblock of block_encoding.h.
struct Type {
  uint32_t id;  // In the file.
  std::string_view name;
  int unit_bytes;
  std::optional<DType> float_type = std::nullopt;
  // These two are for the other types.
  BlockEncoding encoding = {};
  void (*read_unit)(const uint8_t* unit, int index, QuantizedRow& row) = nullptr;

  int unit_size() const { return float_type ? 1 : encoding.superblock_size * kBlockInputs; }

  // Fills `row`, which has this encoding, from the bytes of a stored row.
  void ReadRow(const char* bytes, QuantizedRow& row) const;
};

inline constexpr Type kF32Type = {0, "F32", 4, DType::kF32};

// A type that is not supported is refused by name.
absl::StatusOr<const Type*> FindType(uint32_t id);

}  // namespace kvrelay::gguf
