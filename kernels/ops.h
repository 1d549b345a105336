// The ops that a Backend runs, each as plain data. Attention, experts and sampling keep state
// between calls, so they are objects instead: see attention.h, expert_mixer.h and sampler.h.
//
// To add an op, define it here and list it in `Op`. The compiler then asks for it in three files:
//
//   reference/reference_ops.cc   a plain loop that defines the result, and an example that every
//                                back end must reproduce at start-up
//   cpu/simd/ops.h               the inner loop, written once over Highway, and its threading
//   cuda/ops.cu                  the kernel and its launch; compiled only with the CUDA toolkit
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <variant>

#include "kernels/tensor.h"

namespace kvrelay {

// Weights [num_rows, num_cols], with a row for each output, in a layout of the back end's choice.
class Matrix {
 public:
  virtual ~Matrix() = default;
  virtual int num_rows() const = 0;
  virtual int num_cols() const = 0;
  virtual int64_t size_bytes() const = 0;
  // Empty, except in a StackedMatrix.
  virtual std::span<const std::unique_ptr<Matrix>> parts() const { return {}; }

  // The type in which a product's input is best given, because the product rounds it to that type
  // anyway. It is f32 unless the back end takes_16_bit_activations().
  virtual DType input_type() const { return DType::kF32; }

  // The narrowest type in which a product can write its result. It is never f16: the results of
  // real models can exceed 65,504, whereas bf16 has the range of f32.
  DType output_type() const { return input_type() == DType::kBF16 ? DType::kBF16 : DType::kF32; }
};

// Whether an op replaces its output or adds to it.
enum class WriteMode { kOverwrite, kAdd };

// kClampedSwiglu is gpt-oss's. It caps x at kSwigluLimit and gives x * sigmoid(kSwigluGain * x). It
// also replaces the multiplier by 1 plus the multiplier, clamped to that limit on both sides.
enum class Activation { kSilu, kGeluTanh, kClampedSwiglu };
inline constexpr float kSwigluGain = 1.702F;
inline constexpr float kSwigluLimit = 7;

enum class NormKind { kRms, kLayer };

// Every op has a name for messages, and lists its tensors. Tensors are in device memory, and spans
// are in host memory.
//
// Tensors are f32. On a back end that takes_16_bit_activations(), each may also be f16 or bf16,
// except for weights, biases and embeddings. The arithmetic is in f32 whatever the types.

// out[i] = table[IdOf(i)]
struct EmbedOp {
  static constexpr std::string_view kName = "Embed";

  const Matrix* table = nullptr;
  std::span<const int32_t> ids;
  WriteMode mode = WriteMode::kOverwrite;
  Rows out;
  // Unless null, a list in device memory, such as a sampler's tokens, into which `ids` are indices.
  const int32_t* lookup = nullptr;

  auto tensors() const { return std::array{&out}; }

  // Only for a back end that computes in host memory.
  int32_t IdOf(int i) const { return lookup != nullptr ? lookup[ids[i]] : ids[i]; }
};

// out[i] = x[indices[i]]. `out` may be the first rows of `x` if the indices ascend.
struct SelectRowsOp {
  static constexpr std::string_view kName = "SelectRows";

  Rows x;
  std::span<const int32_t> indices;
  Rows out;

  auto tensors() const { return std::array{&x, &out}; }
};

// out = x · weightsᵀ + bias. `out` is f32 or of weights->output_type(), and must not overlap `x`.
struct MatMulOp {
  static constexpr std::string_view kName = "MatMul";

  Rows x;
  const Matrix* weights = nullptr;
  Rows bias;  // [1, weights->num_rows()], or absent
  WriteMode mode = WriteMode::kOverwrite;
  Rows out;

  auto tensors() const { return std::array{&x, &bias, &out}; }
};

// Normalises each row of `x` in groups of weight.num_cols columns, such as heads. `out` may be `x`.
struct NormalizeOp {
  static constexpr std::string_view kName = "Normalize";

  NormKind kind = NormKind::kRms;
  float epsilon = 0;
  Rows weight;  // One row for all groups, or a row for each.
  Rows bias;    // Of the shape of `weight`, or absent.
  Rows x;
  Rows out;

  auto tensors() const { return std::array{&weight, &bias, &x, &out}; }

  constexpr int group_size() const { return weight.num_cols; }
  constexpr const float* WeightOf(int group) const {
    return weight.row(weight.num_rows > 1 ? group : 0);
  }
  // Null without a bias.
  constexpr const float* BiasOf(int group) const {
    return bias.is_absent() ? nullptr : bias.row(bias.num_rows > 1 ? group : 0);
  }
};

// x = activation(x) * multiplier, element by element.
struct ActivateOp {
  static constexpr std::string_view kName = "Activate";

  Activation activation = Activation::kSilu;
  Rows x;
  Rows multiplier;  // If absent, it counts as 1.

  auto tensors() const { return std::array{&x, &multiplier}; }
};

// x *= sigmoid(gates)
struct GateOp {
  static constexpr std::string_view kName = "Gate";

  Rows x;
  Rows gates;  // Of the shape of `x`, or a single column, which gates whole rows.

  auto tensors() const { return std::array{&x, &gates}; }
};

// out = factor * x. `out` may be `x`.
struct ScaleOp {
  static constexpr std::string_view kName = "Scale";

  float factor = 1;
  Rows x;
  WriteMode mode = WriteMode::kOverwrite;
  Rows out;

  auto tensors() const { return std::array{&x, &out}; }
};

// x = cap * tanh(x / cap)
struct SoftCapOp {
  static constexpr std::string_view kName = "SoftCap";

  float cap = 0;
  Rows x;

  auto tensors() const { return std::array{&x}; }
};

using Op = std::variant<MatMulOp, EmbedOp, SelectRowsOp, NormalizeOp, ActivateOp, GateOp, ScaleOp,
                        SoftCapOp>;

// Calls visit(const Rows&) for each tensor of `op` that is not absent.
template <typename Visit>
void ForEachTensor(const Op& op, Visit visit) {
  std::visit(
      [&](const auto& each) {
        for (const Rows* tensor : each.tensors()) {
          if (!tensor->is_absent()) visit(*tensor);
        }
      },
      op);
}

}  // namespace kvrelay
