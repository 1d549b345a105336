#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/format/shape.h"
#include "kernels/dtype.h"

namespace kvrelay {

// How a tensor's elements are stored.
struct WeightEncoding {
  std::string name;  // Such as "BF16". It appears in messages, and is part of the fingerprint.
  std::optional<DType> float_type;  // Set if the elements are floats that the kernels read.

  bool operator==(const WeightEncoding&) const = default;
};

struct TensorInfo {
  WeightEncoding encoding;
  Shape shape;

  // The extent of the first dimension, along which a tensor is sliced.
  int64_t num_rows() const { return shape.empty() ? 1 : shape.front(); }

  bool operator==(const TensorInfo&) const = default;
};

// The named tensors that a model is loaded from. This is all that the loader knows of a checkpoint,
// so a new file format is a new implementation, which OpenModel() chooses.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // The names of all tensors, in ascending order. The methods below take only these.
  virtual std::vector<std::string> Names() const = 0;

  virtual TensorInfo Info(const std::string& name) const = 0;

  // The rows [first_row, first_row + num_rows) of a tensor, in its own encoding: row-major,
  // little-endian and at any alignment. The bytes stay valid for as long as the source lives.
  virtual std::string_view ReadRows(const std::string& name, int64_t first_row,
                                    int64_t num_rows) const = 0;

  // Returns DATA_LOSS if the tensors may have changed since the source was opened. Call it after
  // reading, and before trusting what was read.
  virtual absl::Status CheckUnchanged() const = 0;

  // Lets the system reclaim the memory of what has been read so far. The bytes stay readable.
  virtual void ReleasePages() const = 0;
};

}  // namespace kvrelay
