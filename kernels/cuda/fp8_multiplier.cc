#include "kernels/cuda/fp8_multiplier.h"

#include <algorithm>
#include <vector>

namespace kvrelay::cuda {
namespace {

// Pieces start at multiples of these, which suits the library's tiles and keeps operands aligned.
constexpr int kPieceRowUnit = 128;
constexpr int kPieceOutputUnit = 256;
constexpr int kMaxPieceRows = 16 * kPieceRowUnit;
static_assert(kPieceRowUnit * kBlockInputs % CublasLt::kAlignment == 0);
static_assert(kSumsPerProcessor % (kPieceRowUnit * kPieceOutputUnit) == 0);

struct Fp8Piece {
  int first_row;
  int first_output;
  CublasLt::Shape shape;
};

// Cuts a product into pieces whose sums fit the scratch memory. A whole piece has a large tile for
// each processor, and its sums are few enough to wait in the L2 cache until they are scaled.
std::vector<Fp8Piece> CutIntoPieces(const ProductView& product, SumScratch scratch) {
  const int num_rows = product.x.num_rows;
  const auto num_outputs = static_cast<int>(RoundUp(product.out.num_cols, kBlockOutputs));
  const auto max_rows =
      static_cast<int>(std::min<int64_t>(kMaxPieceRows, scratch.num_floats() / kPieceOutputUnit));
  std::vector<Fp8Piece> pieces;
  for (int row = 0; row < num_rows; row += max_rows) {
    const int height = std::min(max_rows, num_rows - row);
    const auto width =
        static_cast<int>(scratch.num_floats() / height / kPieceOutputUnit * kPieceOutputUnit);
    for (int output = 0; output < num_outputs; output += width) {
      pieces.push_back(
          {row, output, {height, std::min(width, num_outputs - output), product.x.num_cols}});
    }
  }
  return pieces;
}

}  // namespace

void Fp8Multiplier::Note(const MatrixView& weights) {
  max_depth_ = std::max<int64_t>(max_depth_, InputsFor(weights, 1).num_cols);
}

void Fp8Multiplier::Reserve(int num_rows) {
  codes_.Fix(num_rows * max_depth_);
  scales_.Fix<float>(num_rows);
}

bool Fp8Multiplier::Multiply(const ProductView& product, SumScratch scratch) {
  const std::vector<Fp8Piece> pieces = CutIntoPieces(product, scratch);
  if (!std::ranges::all_of(pieces,
                           [&](const Fp8Piece& one) { return library_.Supports(one.shape); })) {
    return false;
  }
  const int64_t depth = product.x.num_cols;
  const Fp8Inputs inputs{codes_.Get(product.x.num_rows * depth),
                         scales_.Get<float>(product.x.num_rows)};
  LaunchFp8Quantization(product.x, inputs, stream_);
  for (const auto& [first_row, first_output, shape] : pieces) {
    library_.Multiply(shape, inputs.codes + first_row * depth,
                      product.weights.data + first_output * depth, scratch.data);
    const Rows sums{scratch.data, shape.num_rows, shape.num_outputs, shape.num_outputs};
    LaunchFp8Scaling({product, inputs.scales, sums, first_row, first_output}, stream_);
  }
  return true;
}

}  // namespace kvrelay::cuda
