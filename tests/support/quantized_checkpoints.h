// The checkpoints of tests/data/quantized, which tools/make_quantized_fixtures.py describes.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/json.h"
#include "common/model/weight_source.h"
#include "tests/support/expected_logits.h"
#include "tests/support/files.h"

namespace kvrelay::test {

inline constexpr const char* kQuantizedCheckpoints[] = {"awq",
                                                        "compressed_fp8",
                                                        "compressed_fp8_block",
                                                        "compressed_int4",
                                                        "compressed_int4_act_order",
                                                        "compressed_int8",
                                                        "compressed_int8_packed",
                                                        "compressed_int8_zero_points",
                                                        "fp8_block",
                                                        "fp8_modelopt",
                                                        "fp8_tensor",
                                                        "gguf_iq4_nl",
                                                        "gguf_iq4_xs",
                                                        "gguf_mixed",
                                                        "gguf_mxfp4",
                                                        "gguf_q2_k",
                                                        "gguf_q3_k",
                                                        "gguf_q4_0",
                                                        "gguf_q4_1",
                                                        "gguf_q4_k",
                                                        "gguf_q5_0",
                                                        "gguf_q5_1",
                                                        "gguf_q5_k",
                                                        "gguf_q6_k",
                                                        "gguf_q8_0",
                                                        "gptq",
                                                        "gptq_act_order",
                                                        "gptq_int8",
                                                        "gptq_v2",
                                                        "mxfp4"};

// A quantised matrix's weights [outputs, inputs], by way of the layout that the kernels read.
inline std::vector<float> DecodeWeights(const WeightSource& source, const std::string& name) {
  const auto [encoding, shape] = source.Info(name);
  const QuantizedRows reader = source.OpenQuantized(name);
  QuantizedMatrix matrix{*encoding.blocks, static_cast<int>(shape[0]), static_cast<int>(shape[1])};
  std::vector<std::byte> bytes(matrix.size_bytes());
  matrix.data = bytes.data();
  matrix.input_order = reader.input_order;
  QuantizedRow row(matrix.encoding, matrix.num_cols);
  std::vector<float> values(shape[0] * shape[1]);
  for (int i = 0; i < matrix.num_rows; ++i) {
    reader.read(i, row);
    row.PackInto(bytes.data(), i);
    matrix.ReadRow(i, /*add=*/false, &values[i * shape[1]]);
  }
  return values;
}

struct QuantizedCheckpoint {
  explicit QuantizedCheckpoint(std::string_view name)
      : folder(DataPath("quantized") / name),
        model(name == "gguf_mixed"       ? folder / "model-00002-of-00003.gguf"
              : name.starts_with("gguf") ? folder / "model.gguf"
                                         : folder) {}

  // The largest error is a matter of chance, and the kernels do not round the very same blocks. A
  // wrong order or scale costs more than 1.
  float tolerance() const { return 3 * decoded["rounding_error"].get<float>(); }

  const std::filesystem::path folder;
  const std::filesystem::path model;
  const Json decoded = ReadJsonObject(folder / "decoded.json").value();
  const ExpectedLogits expected = ExpectedLogits(folder).For(model);
};

}  // namespace kvrelay::test
