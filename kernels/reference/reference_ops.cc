// Each op has two functions here. Compute() is the plain loop that defines its result. Example()
// runs it on small, awkward inputs, on which every back end must agree with that loop at start-up.
#include "kernels/reference/reference_ops.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <string>
#include <type_traits>

namespace kvrelay {
namespace {

template <typename SomeOp>
using Of = std::type_identity<SomeOp>;

// No vector width divides this.
constexpr int kExampleCols = 37;

void Put(double value, WriteMode mode, float& out) {
  out = static_cast<float>(mode == WriteMode::kAdd ? out + value : value);
}

// Rounds one block of a product's inputs, as quantized.h describes.
void RoundInputs(std::span<float> block) {
  float largest = 0;
  for (const float input : block) largest = std::max(largest, std::abs(input));
  for (float& input : block) input = std::nearbyint(input * InputFactor(largest)) * (largest / 127);
}

void Compute(const MatMulOp& op) {
  const auto& matrix = static_cast<const ReferenceMatrix&>(*op.weights);
  const int depth = op.x.num_cols;
  for (int r = 0; r < op.x.num_rows; ++r) {
    std::vector<float> inputs(depth);
    for (int k = 0; k < depth; ++k) inputs[k] = op.x.row(r)[matrix.InputOf(k)];
    for (int k = 0; matrix.is_quantized() && k < depth; k += kBlockInputs) {
      RoundInputs(std::span(inputs).subspan(k, std::min(kBlockInputs, depth - k)));
    }
    for (int n = 0; n < matrix.num_rows(); ++n) {
      double sum = op.bias.is_absent() ? 0 : op.bias.row(0)[n];
      for (int k = 0; k < matrix.num_cols(); ++k) sum += double{inputs[k]} * matrix.row(n)[k];
      Put(sum, op.mode, op.out.row(r)[n]);
    }
  }
}

void Example(Of<MatMulOp>, Probe& probe) {
  for (const auto& [matrix, type, row_counts] : probe.ExampleWeights()) {
    const Rows bias = probe.NoiseRows(1, matrix->num_rows());
    for (const int num_rows : row_counts) {
      const Rows x = probe.NoiseRows(num_rows, matrix->num_cols());
      const Rows out = probe.NoiseRows(num_rows, matrix->num_rows());
      probe.Run(MatMulOp{x, matrix.get(), bias, WriteMode::kAdd, out}, out,
                " of " + std::to_string(num_rows) + " rows in " + type);
    }
  }
}

void Compute(const EmbedOp& op) {
  const auto& table = static_cast<const ReferenceMatrix&>(*op.table);
  for (int i = 0; i < std::ssize(op.ids); ++i) {
    const float* row = table.row(op.IdOf(i));
    for (int c = 0; c < table.num_cols(); ++c) {
      Put(row[c], op.mode, op.out.row(i)[table.InputOf(c)]);
    }
  }
}

void Example(Of<EmbedOp>, Probe& probe) {
  for (const auto& [table, type, row_counts] : probe.ExampleWeights()) {
    const int32_t ids[] = {table->num_rows() - 1, 0, table->num_rows() / 2};
    const Rows out = probe.NoiseRows(3, table->num_cols());
    probe.Run(EmbedOp{table.get(), ids, WriteMode::kAdd, out}, out, " in " + type);
  }
}

void Compute(const SelectRowsOp& op) {
  for (int i = 0; i < std::ssize(op.indices); ++i) {
    std::memmove(op.out.row(i), op.x.row(op.indices[i]), op.x.num_cols * sizeof(float));
  }
}

void Example(Of<SelectRowsOp>, Probe& probe) {
  const int32_t indices[] = {2, 0};
  const Rows out = probe.NoiseRows(2, kExampleCols);
  probe.Run(SelectRowsOp{probe.NoiseRows(3, kExampleCols), indices, out}, out);
}

void NormalizeGroup(const NormalizeOp& op, int row, int group) {
  const int size = op.group_size(), first = group * size;
  const float* x = op.x.row(row) + first;
  const float *weight = op.WeightOf(group), *bias = op.BiasOf(group);
  double mean = 0;
  if (op.kind == NormKind::kLayer) {
    for (int i = 0; i < size; ++i) mean += x[i];
    mean /= size;
  }
  double squares = 0;
  for (int i = 0; i < size; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const double scale = 1 / std::sqrt(squares / size + op.epsilon);
  for (int i = 0; i < size; ++i) {
    const double offset = bias != nullptr ? bias[i] : 0;
    op.out.row(row)[first + i] = static_cast<float>((x[i] - mean) * scale * weight[i] + offset);
  }
}

void Compute(const NormalizeOp& op) {
  for (int r = 0; r < op.x.num_rows; ++r) {
    for (int group = 0; group < op.x.num_cols / op.group_size(); ++group) {
      NormalizeGroup(op, r, group);
    }
  }
}

void Example(Of<NormalizeOp>, Probe& probe) {
  for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
    const Rows weight = probe.NoiseRows(1, kExampleCols), bias = probe.NoiseRows(1, kExampleCols);
    const Rows x = probe.NoiseRows(2, 2 * kExampleCols);
    probe.Run(NormalizeOp{kind, 1e-5F, weight, bias, x, x}, x);
  }
}

double Activated(Activation activation, double x) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  if (activation == Activation::kClampedSwiglu) {
    x = std::min<double>(x, kSwigluLimit);
    return x / (1 + std::exp(-kSwigluGain * x));
  }
  return 0.5 * x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

void Compute(const ActivateOp& op) {
  for (int r = 0; r < op.x.num_rows; ++r) {
    for (int c = 0; c < op.x.num_cols; ++c) {
      double factor = op.multiplier.is_absent() ? 1 : op.multiplier.row(r)[c];
      if (op.activation == Activation::kClampedSwiglu && !op.multiplier.is_absent()) {
        factor = 1 + std::clamp<double>(factor, -kSwigluLimit, kSwigluLimit);
      }
      op.x.row(r)[c] = static_cast<float>(Activated(op.activation, op.x.row(r)[c]) * factor);
    }
  }
}

void Example(Of<ActivateOp>, Probe& probe) {
  for (const Activation activation :
       {Activation::kSilu, Activation::kGeluTanh, Activation::kClampedSwiglu}) {
    const Rows x = probe.NoiseRows(2, kExampleCols);
    probe.Run(ActivateOp{activation, x, probe.NoiseRows(2, kExampleCols)}, x);
  }
}

void Compute(const GateOp& op) {
  for (int r = 0; r < op.x.num_rows; ++r) {
    for (int c = 0; c < op.x.num_cols; ++c) {
      const double gate = op.gates.row(r)[op.gates.num_cols > 1 ? c : 0];
      op.x.row(r)[c] = static_cast<float>(op.x.row(r)[c] / (1 + std::exp(-gate)));
    }
  }
}

void Example(Of<GateOp>, Probe& probe) {
  for (const int num_gates : {1, kExampleCols}) {
    const Rows x = probe.NoiseRows(2, kExampleCols);
    probe.Run(GateOp{x, probe.NoiseRows(2, num_gates)}, x);
  }
}

void Compute(const ScaleOp& op) {
  for (int r = 0; r < op.x.num_rows; ++r) {
    for (int c = 0; c < op.x.num_cols; ++c) {
      Put(double{op.factor} * op.x.row(r)[c], op.mode, op.out.row(r)[c]);
    }
  }
}

void Example(Of<ScaleOp>, Probe& probe) {
  const Rows out = probe.NoiseRows(2, kExampleCols);
  probe.Run(ScaleOp{3, probe.NoiseRows(2, kExampleCols), WriteMode::kAdd, out}, out);
}

void Compute(const SoftCapOp& op) {
  for (int r = 0; r < op.x.num_rows; ++r) {
    for (float& value : std::span(op.x.row(r), op.x.num_cols)) {
      value = static_cast<float>(op.cap * std::tanh(double{value} / op.cap));
    }
  }
}

void Example(Of<SoftCapOp>, Probe& probe) {
  const Rows x = probe.NoiseRows(2, kExampleCols);
  probe.Run(SoftCapOp{0.5F, x}, x);
}

template <typename... Ops>
void ExampleOfEach(Of<std::variant<Ops...>>, Probe& probe) {
  (Example(Of<Ops>(), probe), ...);
}

}  // namespace

void RunReferenceOp(const Op& op) {
  std::visit([](const auto& each) { Compute(each); }, op);
}

void RunOpExamples(Probe& probe) { ExampleOfEach(Of<Op>(), probe); }

ReferenceMatrix::ReferenceMatrix(std::span<const HostMatrix> parts) : num_cols_(parts[0].num_cols) {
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

ReferenceMatrix::ReferenceMatrix(const QuantizedMatrix& weights)
    : num_rows_(weights.num_rows),
      num_cols_(weights.num_cols),
      values_(int64_t{num_rows_} * num_cols_),
      input_order_(weights.input_order.begin(), weights.input_order.end()),
      is_quantized_(true) {
  QuantizedMatrix as_stored = weights;
  as_stored.input_order = {};
  for (int64_t r = 0; r < num_rows_; ++r) {
    as_stored.ReadRow(r, /*add=*/false, &values_[r * num_cols_]);
  }
}

}  // namespace kvrelay
