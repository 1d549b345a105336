#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/quantize.h"

namespace kvrelay {

// Makes inputs on one back end for the start-up check, and records the outputs. Two probes that get
// the same calls make the same inputs, so their results can be compared.
class Probe {
 public:
  struct Result {
    std::string name;
    std::vector<float> values;
    DType dtype = DType::kF32;  // What the back end rounded them to.
  };

  // Weights, the name of their type, and the numbers of rows to multiply them by.
  struct Weights {
    std::unique_ptr<Matrix> matrix;
    std::string type;
    std::vector<int> row_counts = {1, 2, 3, 5, 23, 47, 65};
  };

  explicit Probe(Backend& backend) : backend_(backend) {}

  Backend& backend() const { return backend_; }
  const std::vector<Result>& results() const { return results_; }

  // Values in [-1, 1), on the host or on the device. The latter live as long as the probe.
  std::vector<float> Noise(int count);
  // A back end that takes only f32 gets the same values, rounded to `dtype`, in an f32 tensor.
  Rows NoiseRows(int num_rows, int num_cols, DType dtype = DType::kF32);
  // Such values as weights, which are stored as `dtype` and then perhaps quantised.
  std::unique_ptr<Matrix> NoiseMatrix(DType dtype, WeightFormat format, int num_rows, int num_cols);
  // Matrices of awkward shapes in every type of weight.
  const std::vector<Weights>& ExampleWeights();

  void Record(std::string name, std::vector<float> values);
  void Record(std::string name, Rows rows);

  // Runs `op` and records `result`, under the op's name followed by `detail`.
  template <typename SomeOp>
  void Run(const SomeOp& op, Rows result, const std::string& detail = "") {
    backend_.Run(op);
    Record(std::string(SomeOp::kName) + detail, result);
  }

 private:
  void AddWeights(DType dtype, WeightFormat format, int num_rows, int num_cols);

  Backend& backend_;
  uint32_t noise_state_ = 1;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  std::vector<Weights> weights_;
  std::vector<Result> results_;
};

}  // namespace kvrelay
