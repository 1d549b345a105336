#include "kernels/cpu/packed_matrix.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>
#include <vector>

namespace kvrelay {
namespace {

// How much is packed for a WeightStore at a time.
constexpr int64_t kBatchBytes = int64_t{4} << 20;

// Columns moved at a time: few enough that their part of a panel stays in the first-level cache.
constexpr int kPieceCols = 128;

// A row of the stack of `parts`.
Strided<const std::byte> SourceRow(std::span<const HostMatrix> parts, int64_t row) {
  const HostMatrix* part = parts.data();
  for (; row >= part->num_rows; ++part) row -= part->num_rows;
  const int64_t first = part->transposed ? row : row * part->num_cols;
  return {static_cast<const std::byte*>(part->data) + first * SizeOf(part->dtype), part->dtype,
          part->transposed ? part->num_rows : 1};
}

// Sets bf16 weights below kLeastBf16Operand to zero.
void FlushTinyWeights(std::byte* weights, int64_t size_bytes) {
  using Halves = int16_t __attribute__((vector_size(16)));
  constexpr auto kLeast = static_cast<int16_t>(std::bit_cast<uint32_t>(kLeastBf16Operand) >> 16);
  for (int64_t offset = 0; offset < size_bytes; offset += sizeof(Halves)) {
    Halves bits;
    std::memcpy(&bits, weights + offset, sizeof bits);
    bits &= (bits & 0x7FFF) >= kLeast;
    std::memcpy(weights + offset, &bits, sizeof bits);
  }
}

std::string DescribeShape(int num_rows, int num_cols) {
  return " " + std::to_string(num_rows) + "x" + std::to_string(num_cols);
}

PackingRecipe RecipeOf(std::span<const HostMatrix> parts, int64_t size_bytes) {
  PackingRecipe recipe{.layout = "panels", .size_bytes = size_bytes};
  for (const HostMatrix& part : parts) {
    recipe.layout += DescribeShape(part.num_rows, part.num_cols);
    recipe.layout.append(part.transposed ? " transposed " : " ").append(NameOf(part.dtype));
    recipe.sources.emplace_back(static_cast<const std::byte*>(part.data),
                                SizeOf(part.dtype) * part.num_rows * part.num_cols);
  }
  return recipe;
}

}  // namespace

PackedMatrix::PackedMatrix(std::span<const HostMatrix> parts, PanelFormat format)
    : panel_width_(2 * format.num_lanes), num_cols_(parts[0].num_cols), dtype_(parts[0].dtype) {
  for (const HostMatrix& part : parts) num_rows_ += part.num_rows;
  input_form_ = dtype_ == DType::kBF16 ? format.bf16_form : InputForm::kF32;
}

PackedMatrix::PackedMatrix(std::span<const HostMatrix> parts, PanelFormat format,
                           WeightArena& arena, ThreadPool& pool)
    : PackedMatrix(parts, format) {
  const std::shared_ptr<std::byte> memory = arena.Allocate(size_bytes());
  Pack(parts, {0, num_panels()}, memory.get(), pool);
  data_ = memory;
}

PackedMatrix::PackedMatrix(std::span<const HostMatrix> parts, PanelFormat format,
                           WeightStore& store, ThreadPool& pool)
    : PackedMatrix(parts, format) {
  // A packed panel is part of the recipe, so that a file in any other layout, past or future, gets
  // another name.
  std::vector<std::byte> sample(panel_bytes());
  PackPanel(parts, 0, sample.data());
  PackingRecipe recipe = RecipeOf(parts, size_bytes());
  recipe.sources.emplace_back(sample);
  recipe.layout += " form " + std::to_string(static_cast<int>(input_form_));

  data_ = store.GetOrPack(recipe, [&](const WeightStore::Sink& sink) {
    const int step = static_cast<int>(kBatchBytes / panel_bytes()) + 1;
    std::vector<std::byte> batch;
    for (int first = 0; first < num_panels(); first += step) {
      const Range panels{first, std::min(first + step, num_panels())};
      batch.assign(panels.size() * panel_bytes(), std::byte{0});
      Pack(parts, panels, batch.data(), pool);
      sink(batch);
    }
  });
}

template <class Byte>
Strided<Byte> PackedMatrix::RowInPanel(Byte* panel, int row, int within_term) const {
  const int num_lanes = panel_width_ / 2;
  int place = row % panel_width_;
  if (inputs_per_term() == 2) {
    place = 2 * place + 1 - within_term;
  } else if (dtype_ == DType::kBF16) {
    place = place % num_lanes * 2 + place / num_lanes;
  }
  return {panel + place * SizeOf(dtype_), dtype_, panel_width_ * inputs_per_term()};
}

void PackedMatrix::Pack(std::span<const HostMatrix> parts, Range panels, std::byte* out,
                        ThreadPool& pool) const {
  pool.ForEach(panels.size(), panel_bytes(),
               [&](int i) { PackPanel(parts, panels.begin + i, out + i * panel_bytes()); });
}

void PackedMatrix::PackPanel(std::span<const HostMatrix> parts, int panel, std::byte* out) const {
  const int end_row = std::min(num_rows_, (panel + 1) * panel_width_), step = inputs_per_term();
  for (int col = 0; col < num_cols_; col += kPieceCols) {
    const int count = std::min(kPieceCols, num_cols_ - col);
    for (int row = panel * panel_width_; row < end_row; ++row) {
      for (int i = 0; i < step; ++i) {
        CopyStrided(SourceRow(parts, row).Skip(col + i).Every(step),
                    RowInPanel(out, row, i).Skip(col / step), DivideUp(count - i, step));
      }
    }
  }
  if (input_form_ != InputForm::kF32) FlushTinyWeights(out, panel_bytes());
}

void PackedMatrix::ReadRow(int row, WriteMode mode, float* out) const {
  const std::byte* const panel = data_.get() + row / panel_width_ * panel_bytes();
  const int step = inputs_per_term();
  float piece[kPieceCols];
  for (int col = 0; col < num_cols_; col += kPieceCols) {
    const int count = std::min(kPieceCols, num_cols_ - col);
    for (int i = 0; i < step; ++i) {
      CopyStrided(RowInPanel(panel, row, i).Skip(col / step),
                  {reinterpret_cast<std::byte*>(piece + i), DType::kF32, step},
                  DivideUp(count - i, step));
    }
    for (int i = 0; i < count; ++i) {
      out[col + i] = mode == WriteMode::kAdd ? out[col + i] + piece[i] : piece[i];
    }
  }
}

PackedQuantized::PackedQuantized(const QuantizedMatrix& weights)
    : input_order_(weights.input_order.begin(), weights.input_order.end()), view_(weights) {
  view_.input_order = input_order_;
}

PackedQuantized::PackedQuantized(const QuantizedMatrix& weights, WeightArena& arena)
    : PackedQuantized(weights) {
  const std::shared_ptr<std::byte> memory = arena.Allocate(weights.size_bytes());
  std::copy_n(weights.data, weights.size_bytes(), memory.get());
  data_ = memory;
  view_.data = data_.get();
}

PackedQuantized::PackedQuantized(const QuantizedMatrix& weights, WeightStore& store)
    : PackedQuantized(weights) {
  const std::span<const std::byte> bytes(weights.data, weights.size_bytes());
  data_ = store.GetOrPack({"as given", {bytes}, weights.size_bytes()},
                          [&](const WeightStore::Sink& sink) { sink(bytes); });
  view_.data = data_.get();
}

}  // namespace kvrelay
