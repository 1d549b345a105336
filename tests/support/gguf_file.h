#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/json.h"
#include "common/format/shape.h"

namespace kvrelay::test {

// The contents of a GGUF file, to edit or damage.
struct GgufFile {
  struct Tensor {
    uint32_t type = 0;
    Shape shape;
    std::string bytes;
  };

  GgufFile() = default;
  explicit GgufFile(const std::filesystem::path& path);

  std::string Bytes() const;

  // Integers are written as I64, other numbers as F32, and a list has the type of its first
  // element.
  Json metadata = Json::object();
  std::map<std::string, Tensor> tensors;
};

// A little-endian integer of `size` bytes.
std::string Integer(uint64_t value, int size);

}  // namespace kvrelay::test
