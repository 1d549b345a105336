#include "kernels/cpu/matmul.h"

#include <algorithm>

namespace kvrelay {
namespace {

// A product of fewer rows takes as long as one of this many, because it is bound by memory.
constexpr int kMemoryBoundRows = 4;

// Rows are shared out in groups that the quantised kernels' tiles divide.
constexpr int kRowGroup = 8;

// A block of rows should fit KernelTable::row_block_bytes. But each block reads all the weights
// again, so long rows may spill into the third-level cache.
int MaxBlockRows(const KernelTable& kernels, int64_t row_bytes) {
  return std::clamp<int>(kernels.row_block_bytes / row_bytes, kernels.min_block_rows,
                         kMaxBlockRows);
}

}  // namespace

template <class Task>
void MatMulRunner::RunTasks(int num_rows, int num_blocks, int num_panels, int panel_cycles,
                            const Task& task) {
  // Panels go to tasks in bundles that the kernels can read side by side.
  const int bundle_size =
      num_rows <= kMaxStreamedRows && !kernels_.streaming.is_single ? kMaxPanelStreams : 2;
  const int num_bundles = DivideUp(num_panels, bundle_size);
  const int64_t cycles = int64_t{std::max(num_rows, kMemoryBoundRows)} * panel_cycles * num_panels;
  const int num_strips = std::min(num_bundles, DivideUp(pool_.NumTasksFor(cycles), num_blocks));
  const EvenSplit strip_bundles(num_bundles, num_strips);

  pool_.Run(num_blocks * num_strips, [&](int index, int /*thread*/) {
    const Range bundles = strip_bundles[index % num_strips];
    task(index / num_strips,
         Range{bundles.begin * bundle_size, std::min(num_panels, bundles.end * bundle_size)});
  });
}

void MatMulRunner::Run(const MatMulOp& op, const Op* producer) {
  const Rows out{op.out.data, op.x.num_rows, op.weights->num_rows(), op.out.stride};
  if (out.num_rows == 0 || out.num_cols == 0) return;
  const ProductOutput output{op.bias.row(0), op.mode, out};
  if (const auto* quantized = dynamic_cast<const PackedQuantized*>(op.weights)) {
    Multiply(producer, op.x, quantized->view(), output);
  } else {
    Multiply(producer, op.x, static_cast<const PackedMatrix&>(*op.weights), output);
  }
}

void MatMulRunner::Multiply(const Op* producer, Rows x, const PackedMatrix& weights,
                            const ProductOutput& output) {
  const int depth = weights.depth();
  const int max_tile_rows =
      weights.input_form() == InputForm::kBf16Amx ? 2 * kAmxSide : kernels_.max_tile_rows;
  const EvenSplit tile_rows = EvenSplit::AtMost(x.num_rows, max_tile_rows);
  packed_x_.Reserve(int64_t{x.num_rows} * depth + kAmxSide * kAmxSide);
  pool_.ForEach(tile_rows.num_parts(), int64_t{depth} * max_tile_rows, [&](int tile) {
    const Range rows = tile_rows[tile];
    if (producer != nullptr) kernels_.run_rows(*producer, rows);
    kernels_.pack_tile(weights.input_form(), x.Slice(rows.begin, rows.size()), depth,
                       packed_x_.data() + int64_t{rows.begin} * depth);
  });

  const EvenSplit block_tiles = EvenSplit::AtMost(
      tile_rows.num_parts(), MaxBlockRows(kernels_, depth * sizeof(float)) / max_tile_rows);
  RunTasks(x.num_rows, block_tiles.num_parts(), weights.num_panels(), depth,
           [&](int block, Range panels) {
             kernels_.multiply({.x = packed_x_.data(),
                                .form = weights.input_form(),
                                .tile_rows = tile_rows,
                                .weights = weights.data(),
                                .dtype = weights.dtype(),
                                .depth = depth,
                                .output = output,
                                .streaming = kernels_.streaming,
                                .tiles = block_tiles[block],
                                .panels = panels});
           });
}

void MatMulRunner::Multiply(const Op* producer, Rows x, const QuantizedMatrix& weights,
                            const ProductOutput& output) {
  const int64_t row_bytes = int64_t{weights.num_blocks()} * InputBlockBytes(weights.encoding.codes);
  rounded_x_.Reserve(x.num_rows * row_bytes);
  const int num_groups = DivideUp(x.num_rows, kRowGroup);
  const auto rows_of = [&](Range groups) {
    return Range{groups.begin * kRowGroup, std::min(x.num_rows, groups.end * kRowGroup)};
  };
  pool_.ForEach(num_groups, int64_t{kRowGroup} * x.num_cols, [&](int group) {
    const Range rows = rows_of({group, group + 1});
    if (producer != nullptr) kernels_.run_rows(*producer, rows);
    kernels_.round_rows(weights, x, rows, rounded_x_.data());
  });

  const EvenSplit block_groups =
      EvenSplit::AtMost(num_groups, MaxBlockRows(kernels_, row_bytes) / kRowGroup);
  RunTasks(x.num_rows, block_groups.num_parts(), weights.num_panels(), x.num_cols,
           [&](int block, Range panels) {
             kernels_.multiply_quantized({rounded_x_.data(), weights, output, kernels_.streaming,
                                          rows_of(block_groups[block]), panels});
           });
}

}  // namespace kvrelay
