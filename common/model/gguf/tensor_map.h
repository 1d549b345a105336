// Gives a GGUF file's tensors the names, shapes and order that they had before conversion.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/format/gguf/header.h"
#include "common/model/config.h"

namespace kvrelay::gguf {

// All of a tensor in the file, or some of its rows.
struct MappedTensor {
  const Type* type = nullptr;
  Shape shape;
  std::string_view bytes;
  // Unless empty, row i is the stored row row_order[i].
  std::vector<int32_t> row_order = {};
  // Unless empty, the stored column k is that of the input input_order[k].
  std::vector<int32_t> input_order = {};
  std::shared_ptr<const std::string> computed = nullptr;  // Holds `bytes`, if the file does not.

  int64_t row_bytes() const { return std::ssize(bytes) / shape.front(); }
};

// By the names that a decoder asks for. A tensor that is not recognised keeps its name and shape,
// so that the check against the decoder's plan refuses it.
using TensorMap = std::map<std::string, MappedTensor>;

// `config` is what the file's own config.json describes. This changes it where GGUF stores weights
// in another way, and gives its RoPE the factors that are stored as tensors.
absl::StatusOr<TensorMap> MapTensors(const Header& header, DecoderConfig& config);

}  // namespace kvrelay::gguf
