#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/format/shape.h"
#include "kernels/dtype.h"
#include "kernels/quantized.h"

namespace kvrelay {

// How a tensor's elements are stored.
struct WeightEncoding {
  std::string name;  // Such as "BF16". It appears in messages, and is part of the fingerprint.
  std::optional<DType> float_type;  // Set if the elements are floats that the kernels read.
  std::optional<BlockEncoding> blocks = std::nullopt;  // Set if they are quantised as those can be.
  bool has_input_order = false;                        // See QuantizedMatrix.
  bool allows_fp8_inputs = false;                      // See QuantizedMatrix.

  bool operator==(const WeightEncoding&) const = default;
};

struct TensorInfo {
  WeightEncoding encoding;
  Shape shape;  // That of a quantised matrix is [outputs, inputs], however it is stored.

  // The extent of the first dimension, along which a tensor is sliced.
  int64_t num_rows() const { return shape.empty() ? 1 : shape.front(); }

  bool operator==(const TensorInfo&) const = default;
};

// Reads a quantised matrix an output at a time.
struct QuantizedRows {
  std::function<void(int row, QuantizedRow& out)> read;  // `out` has the tensor's encoding.
  std::vector<int32_t> input_order;                      // See QuantizedMatrix.
};

// The named tensors that a model is loaded from. This is all that the loader knows of a checkpoint,
// so a new file format is a new implementation, which OpenModel() chooses.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // The names of all tensors, in ascending order. The methods below take only these.
  virtual std::vector<std::string> Names() const = 0;

  virtual TensorInfo Info(const std::string& name) const = 0;

  // The rows [first_row, first_row + num_rows) of a tensor that is not quantised: row-major,
  // little-endian and at any alignment. The bytes stay valid until ReleasePages().
  virtual std::string_view ReadRows(const std::string& name, int64_t first_row,
                                    int64_t num_rows) const = 0;

  // Both take a tensor whose encoding has blocks, and their results must not outlive the source.
  virtual QuantizedRows OpenQuantized(const std::string& name) const = 0;
  // All that its weights depend on, such as codes and scales. The fingerprint covers these bytes.
  virtual std::vector<std::string_view> StoredBytes(const std::string& name) const = 0;

  // Returns DATA_LOSS if the tensors may have changed since the source was opened. Call it after
  // reading, and before trusting what was read.
  virtual absl::Status CheckUnchanged() const = 0;

  // Lets the system reclaim the memory of what has been read so far.
  virtual void ReleasePages() const = 0;
};

}  // namespace kvrelay
