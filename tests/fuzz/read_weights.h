#pragma once

#include <vector>

#include "common/base/check.h"
#include "common/model/weight_source.h"

namespace kvrelay::test {

// Packs and decodes the first and the last row of a quantised matrix.
inline void DecodeEnds(const TensorInfo& info, const QuantizedRows& reader) {
  QuantizedMatrix matrix{*info.encoding.blocks, 1, static_cast<int>(info.shape[1])};
  std::vector<std::byte> bytes(matrix.size_bytes());
  matrix.data = bytes.data();
  matrix.input_order = reader.input_order;
  KVRELAY_CHECK(reader.input_order.empty() || std::ssize(reader.input_order) == matrix.num_cols);
  QuantizedRow row(matrix.encoding, matrix.num_cols);
  std::vector<float> values(matrix.num_cols);
  for (const int index : {0, static_cast<int>(info.shape[0]) - 1}) {
    reader.read(index, row);
    if (!row.IsFinite()) continue;
    row.PackInto(bytes.data(), 0);
    matrix.ReadRow(0, /*add=*/false, values.data());
  }
}

inline void ReadEveryTensor(const WeightSource& source) {
  for (const std::string& name : source.Names()) {
    const TensorInfo info = source.Info(name);
    if (info.encoding.float_type) source.ReadRows(name, 0, info.num_rows());
    if (info.encoding.blocks && info.shape.size() == 2)
      DecodeEnds(info, source.OpenQuantized(name));
  }
}

}  // namespace kvrelay::test
