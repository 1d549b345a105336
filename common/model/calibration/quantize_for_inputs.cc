#include "common/model/calibration/quantize_for_inputs.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <new>
#include <vector>

#include "kernels/calibrated_int4.h"

namespace kvrelay {
namespace {

// The moments are symmetric, so they are computed in strips that end at the diagonal.
constexpr int kStripInputs = 128;
// Rows are summed this many at a time, which keeps the operands of the products in the cache.
constexpr int kRowsAtOnce = 512;

// A factor for each row that gives it a length of 1. A few tokens, such as a sequence's first, have
// activations a thousand times larger than the rest, and would otherwise decide everything.
std::vector<float> RowFactors(Rows inputs) {
  std::vector<float> factors(inputs.num_rows);
  for (int r = 0; r < inputs.num_rows; ++r) {
    float sum = 0;
    for (const float x : std::span(inputs.row(r), inputs.num_cols)) sum += x * x;
    factors[r] = sum > 0 ? 1 / std::sqrt(sum) : 0;
  }
  return factors;
}

// The lower triangle of xᵀx, where x is `inputs` with each row multiplied by its factor. x is
// rounded to bf16, so every product is exact, whichever instructions the processor multiplies with.
std::vector<float> SecondMoments(Rows inputs, std::span<const float> factors, Backend& cpu) {
  const int size = inputs.num_cols;
  std::vector<float> moments(size * size), columns(size * kRowsAtOnce);
  std::vector<uint16_t> rounded(columns.size());
  const Rows sums{moments.data(), size, size, size};
  for (int first_row = 0; first_row < inputs.num_rows; first_row += kRowsAtOnce) {
    const int depth = std::min(kRowsAtOnce, inputs.num_rows - first_row);
    for (int tile = 0; tile < size; tile += 8) {
      for (int r = 0; r < depth; ++r) {
        const float* const row = inputs.row(first_row + r);
        for (int i = tile; i < std::min(size, tile + 8); ++i) {
          columns[i * depth + r] = row[i] * factors[first_row + r];
        }
      }
    }
    Convert(columns.data(), DType::kF32, rounded.data(), DType::kBF16, size * depth);
    Convert(rounded.data(), DType::kBF16, columns.data(), DType::kF32, size * depth);
    const Rows transposed{columns.data(), size, depth, depth};
    for (int first = 0; first < size; first += kStripInputs) {
      const int count = std::min(kStripInputs, size - first);
      const HostMatrix strip{&rounded[first * depth], DType::kBF16, count, depth};
      const std::unique_ptr<Matrix> packed = cpu.PackMatrix({&strip, 1});
      cpu.Run(MatMulOp{.x = transposed.Slice(first, size - first),
                       .weights = packed.get(),
                       .mode = WriteMode::kAdd,
                       .out = sums.Slice(first, size - first).Columns(first, count)});
    }
  }
  return moments;
}

// Like ThreadPool::Run(), for tasks that allocate.
template <class Task>
void RunAllocatingTasks(ThreadPool& pool, int num_tasks, const Task& task) {
  std::atomic<bool> is_out_of_memory = false;
  pool.Run(num_tasks, [&](int index, int /*thread*/) {
    try {
      task(index);
    } catch (const std::bad_alloc&) {
      is_out_of_memory = true;
    }
  });
  if (is_out_of_memory) throw std::bad_alloc();
}

}  // namespace

void QuantizeForInputs(std::span<const HostMatrix> parts, Rows inputs, Backend& cpu,
                       ThreadPool& pool, std::byte* out) {
  const std::vector<InputGroup> groups = GroupInputs(inputs.num_cols);
  const std::vector<float> factors = RowFactors(inputs);
  std::vector<std::vector<float>> moments;
  moments.reserve(groups.size());
  for (const InputGroup& group : groups) {
    moments.push_back(SecondMoments(inputs.Columns(group.first, group.count), factors, cpu));
  }
  std::vector<RoundingPlan> plans(groups.size());
  RunAllocatingTasks(pool, std::ssize(groups),
                     [&](int g) { plans[g] = PlanRounding(moments[g], groups[g].count); });
  RunAllocatingTasks(pool, QuantizedShape(parts, WeightFormat::kInt4).num_panels(),
                     [&](int panel) { QuantizeCalibratedPanel(parts, plans, panel, out); });
}

}  // namespace kvrelay
