#include "kernels/cpu/matmul.h"

#include <algorithm>
#include <cstring>

namespace kvrelay {
namespace {

// A block of rows meets every panel in turn, so it should stay in the second-level cache...
constexpr int kRowBlockBytes = 256 << 10;
// ...but each block reads all the weights again, so long rows may spill into the third.
constexpr int kMinBlockRows = 72;

// Fewer rows take as long as this many, because memory sets the pace.
constexpr int kMemoryBoundRows = 4;

void PackTile(Rows x, Range rows, float* tile) {
  const int whole_cols = RoundDown(x.num_cols, kDepthStep);
  const int64_t step = int64_t{rows.size()} * kDepthStep;
  for (int r = 0; r < rows.size(); ++r) {
    const float* row = x.row(rows.begin + r);
    float* next = tile + r * kDepthStep;
#pragma GCC unroll 4
    for (int col = 0; col < whole_cols; col += kDepthStep, next += step) {
      std::memcpy(next, row + col, kDepthStep * sizeof(float));
    }
    if (whole_cols < x.num_cols) {
      std::fill(std::copy(row + whole_cols, row + x.num_cols, next), next + kDepthStep, 0.0F);
    }
  }
}

}  // namespace

void MatMulRunner::Run(Rows x, const PackedMatrix& weights, const float* bias, WriteMode mode,
                       Rows out) {
  if (x.num_rows == 0 || weights.num_rows() == 0) return;
  const int depth = weights.depth();
  const int num_panels = weights.num_panels();

  const EvenSplit tile_rows = EvenSplit::AtMost(x.num_rows, kernels_.max_tile_rows);
  packed_x_.Reserve(int64_t{x.num_rows} * depth);
  pool_.ForEach(tile_rows.num_parts(), int64_t{depth} * kernels_.max_tile_rows / 2, [&](int tile) {
    PackTile(x, tile_rows[tile], packed_x_.data() + int64_t{tile_rows.begin(tile)} * depth);
  });

  const int max_block_rows =
      std::clamp<int>(kRowBlockBytes / (depth * sizeof(float)), kMinBlockRows, kMaxBlockRows);
  const EvenSplit block_tiles =
      EvenSplit::AtMost(tile_rows.num_parts(), max_block_rows / kernels_.max_tile_rows);

  // Panels go to tasks in bundles that can be streamed side by side.
  const int bundle_size = x.num_rows <= kMaxStreamedRows ? kMaxPanelStreams : 1;
  const int num_bundles = DivideUp(num_panels, bundle_size);
  const int64_t cycles = int64_t{std::max(x.num_rows, kMemoryBoundRows)} * depth * num_panels;
  const int num_strips =
      std::min(num_bundles, DivideUp(pool_.NumTasksFor(cycles), block_tiles.num_parts()));
  const EvenSplit strip_bundles(num_bundles, num_strips);

  pool_.Run(block_tiles.num_parts() * num_strips, [&](int task, int /*thread*/) {
    const Range bundles = strip_bundles[task % num_strips];
    kernels_.multiply({
        .x = packed_x_.data(),
        .tile_rows = tile_rows,
        .weights = weights.data(),
        .dtype = weights.dtype(),
        .depth = depth,
        .bias = bias,
        .mode = mode,
        .out = out.Columns(0, weights.num_rows()),
        .tiles = block_tiles[task / num_strips],
        .panels = {bundles.begin * bundle_size, std::min(num_panels, bundles.end * bundle_size)},
    });
  });
}

}  // namespace kvrelay
