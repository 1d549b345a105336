#include "kernels/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <vector>

#include "kernels/reference/reference_attention.h"

namespace kvrelay {
namespace {

class ReferenceBuffer final : public Buffer {
 public:
  explicit ReferenceBuffer(int64_t num_floats) : values_(std::make_unique<float[]>(num_floats)) {}
  float* data() const override { return values_.get(); }

 private:
  std::unique_ptr<float[]> values_;
};

class ReferenceMatrix final : public Matrix {
 public:
  explicit ReferenceMatrix(std::span<const HostMatrix> parts) : num_cols_(parts[0].num_cols) {
    std::vector<float> stored;
    for (const HostMatrix& part : parts) {
      stored.resize(int64_t{part.num_rows} * num_cols_);
      Convert(part.data, part.dtype, stored.data(), DType::kF32, stored.size());
      for (int64_t r = 0; r < part.num_rows; ++r) {
        for (int64_t c = 0; c < num_cols_; ++c) {
          values_.push_back(stored[part.transposed ? c * part.num_rows + r : r * num_cols_ + c]);
        }
      }
      num_rows_ += part.num_rows;
    }
  }

  explicit ReferenceMatrix(const QuantizedMatrix& weights)
      : num_rows_(weights.num_rows),
        num_cols_(weights.num_cols),
        values_(int64_t{num_rows_} * num_cols_),
        is_quantized_(true) {
    for (int64_t r = 0; r < num_rows_; ++r) weights.ReadRow(r, false, &values_[r * num_cols_]);
  }

  bool is_quantized() const { return is_quantized_; }
  int num_rows() const override { return num_rows_; }
  int num_cols() const override { return num_cols_; }
  int64_t size_bytes() const override { return std::ssize(values_) * sizeof(float); }
  const float* row(int64_t index) const { return values_.data() + index * num_cols_; }

 private:
  int num_rows_ = 0;
  int num_cols_;
  std::vector<float> values_;
  bool is_quantized_ = false;
};

void RoundInputs(std::span<float> block) {
  float largest = 0;
  for (const float input : block) largest = std::max(largest, std::abs(input));
  for (float& input : block) input = std::nearbyint(input * InputFactor(largest)) * (largest / 127);
}

void Put(double value, WriteMode mode, float& out) {
  out = static_cast<float>(mode == WriteMode::kAdd ? out + value : value);
}

void NormalizeGroup(const Norm& norm, const float* x, float* out) {
  double mean = 0;
  if (norm.kind == NormKind::kLayer) {
    for (int i = 0; i < norm.size; ++i) mean += x[i];
    mean /= norm.size;
  }
  double squares = 0;
  for (int i = 0; i < norm.size; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const double scale = 1 / std::sqrt(squares / norm.size + norm.epsilon);
  for (int i = 0; i < norm.size; ++i) {
    const double bias = norm.bias != nullptr ? norm.bias[i] : 0;
    out[i] = static_cast<float>((x[i] - mean) * scale * norm.weight[i] + bias);
  }
}

double Activated(Activation activation, double x) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  return 0.5 * x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

class ReferenceBackend final : public Backend {
 public:
  std::string name() const override { return "reference"; }

  std::unique_ptr<Buffer> Allocate(int64_t num_floats) override {
    return std::make_unique<ReferenceBuffer>(num_floats);
  }

  std::unique_ptr<Buffer> Upload(std::span<const float> values) override {
    std::unique_ptr<Buffer> buffer = Allocate(std::ssize(values));
    std::copy(values.begin(), values.end(), buffer->data());
    return buffer;
  }

  std::span<const float> Download(Rows rows) override {
    return {rows.data, static_cast<size_t>(rows.num_rows) * rows.num_cols};
  }

  std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) override {
    return std::make_unique<ReferenceMatrix>(parts);
  }

  std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) override {
    return std::make_unique<ReferenceMatrix>(weights);
  }

  std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) override {
    return CreateReferenceKvStore(geometry, num_pages);
  }

  std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) override {
    return CreateReferenceAttention(spec);
  }

  void Embed(const Matrix& table, std::span<const int32_t> ids, WriteMode mode, Rows out) override {
    for (int i = 0; i < std::ssize(ids); ++i) {
      const float* row = static_cast<const ReferenceMatrix&>(table).row(ids[i]);
      for (int c = 0; c < table.num_cols(); ++c) Put(row[c], mode, out.row(i)[c]);
    }
  }

  void SelectRows(Rows x, std::span<const int32_t> indices, Rows out) override {
    for (int i = 0; i < std::ssize(indices); ++i) {
      std::memmove(out.row(i), x.row(indices[i]), x.num_cols * sizeof(float));
    }
  }

  void Normalize(const Norm& norm, Rows x, Rows out) override {
    for (int r = 0; r < x.num_rows; ++r) {
      for (int c = 0; c < x.num_cols; c += norm.size) {
        NormalizeGroup(norm.At(c), x.row(r) + c, out.row(r) + c);
      }
    }
  }

  void MatMul(Rows x, const Matrix& weights, const float* bias, WriteMode mode, Rows out) override {
    const auto& matrix = static_cast<const ReferenceMatrix&>(weights);
    for (int r = 0; r < x.num_rows; ++r) {
      std::vector<float> inputs(x.row(r), x.row(r) + x.num_cols);
      for (int k = 0; matrix.is_quantized() && k < x.num_cols; k += kBlockInputs) {
        RoundInputs(std::span(inputs).subspan(k, std::min(kBlockInputs, x.num_cols - k)));
      }
      for (int n = 0; n < matrix.num_rows(); ++n) {
        double sum = bias != nullptr ? bias[n] : 0;
        for (int k = 0; k < matrix.num_cols(); ++k) sum += double{inputs[k]} * matrix.row(n)[k];
        Put(sum, mode, out.row(r)[n]);
      }
    }
  }

  void Activate(Activation activation, Rows x, Rows multiplier) override {
    for (int r = 0; r < x.num_rows; ++r) {
      for (int c = 0; c < x.num_cols; ++c) {
        const double factor = multiplier.data != nullptr ? multiplier.row(r)[c] : 1;
        x.row(r)[c] = static_cast<float>(Activated(activation, x.row(r)[c]) * factor);
      }
    }
  }

  void Scale(float factor, Rows x, WriteMode mode, Rows out) override {
    for (int r = 0; r < x.num_rows; ++r) {
      for (int c = 0; c < x.num_cols; ++c) Put(double{factor} * x.row(r)[c], mode, out.row(r)[c]);
    }
  }

  void SoftCap(float cap, Rows x) override {
    for (int r = 0; r < x.num_rows; ++r) {
      for (float& value : std::span(x.row(r), x.num_cols)) {
        value = static_cast<float>(cap * std::tanh(double{value} / cap));
      }
    }
  }
};

}  // namespace

std::unique_ptr<Backend> CreateReferenceBackend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace kvrelay
