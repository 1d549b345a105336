#include "kernels/cuda/cuda_matmul.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "kernels/cuda/product_check.h"

namespace kvrelay::cuda {
namespace {

// Weights with an order of their own need a second copy of the inputs, after the first.
int64_t InputBytes(const MatrixView& weights) {
  const Rows inputs = InputsFor(weights, 1);
  return inputs.stride * SizeOf(inputs.dtype) * (weights.input_order != nullptr ? 2 : 1);
}

}  // namespace

void MatMulRunner::EndStartUpCheck() {
  max_input_bytes_ = 0;
  has_quantized_weights_ = false;
  inputs_.Release();
  sums_.Release();
  should_try_warpgroups_ = stream_.features().has_warpgroups;
  should_try_fp8_ = device_.compute_capability >= Fp8Multiplier::kMinComputeCapability;
}

void MatMulRunner::Note(const MatrixView& weights) {
  max_input_bytes_ = std::max(max_input_bytes_, InputBytes(weights));
  if (!weights.is_quantized) return;
  has_quantized_weights_ = true;
  if (std::exchange(should_try_warpgroups_, false)) TryWarpgroups(weights.encoding);
  if (!Fp8Multiplier::Takes(weights)) return;
  if (std::exchange(should_try_fp8_, false)) TryFp8();
  if (fp8_) fp8_->Note(weights);
}

void MatMulRunner::TryWarpgroups(const BlockEncoding& encoding) {
  constexpr int kInputs = 400;  // Enough to go round the kernel's ring of stages.
  const auto launch = [this](const ProductView& product, SumScratch scratch) {
    LaunchWarpgroupsProduct(product, product.x, scratch, stream_);
  };
  try {
    CheckProduct(encoding, kInputs, launch, stream_, uploader_);
    uses_warpgroups_ = true;
  } catch (const std::runtime_error& error) {
    if (warn_ == nullptr) return;
    warn_("not using Hopper's kernel for quantised weights, which failed its check: " +
          std::string(error.what()));
  }
}

void MatMulRunner::TryFp8() {
  // A row of one superblock has one scale.
  constexpr BlockEncoding kByRow = {
      .codes = Codes::kFp8, .scale_type = ScaleType::kF32, .superblock_size = kMaxSuperblockSize};
  const auto launch = [this](const ProductView& product, SumScratch scratch) {
    if (!fp8_->Multiply(product, scratch)) throw std::runtime_error("it has no algorithm");
  };
  try {
    fp8_.emplace(stream_, cublas_.workspace());
    CheckProduct(kByRow, kMaxSuperblockSize * kBlockInputs, launch, stream_, uploader_);
  } catch (const std::runtime_error& error) {
    fp8_.reset();
    if (warn_ == nullptr) return;
    warn_("not using cuBLASLt for FP8 weights, so large batches are slower: " +
          std::string(error.what()));
  }
}

void MatMulRunner::Reserve(int num_rows) {
  inputs_.Fix(num_rows * max_input_bytes_);
  sums_.Fix<float>(has_quantized_weights_ ? device_.num_processors * kSumsPerProcessor : 0);
  if (fp8_) fp8_->Reserve(num_rows);
}

bool MatMulRunner::CanReadDirectly(const MatMulOp& op) {
  const Rows wanted = InputsFor(ViewOf(*op.weights), op.x.num_rows);
  return op.x.dtype == wanted.dtype && op.x.num_cols == wanted.num_cols &&
         op.x.stride == wanted.stride && reinterpret_cast<uintptr_t>(op.x.data) % kAccessBytes == 0;
}

Rows MatMulRunner::Inputs(const MatMulOp& op) {
  const MatrixView& weights = ViewOf(*op.weights);
  Rows inputs = InputsFor(weights, op.x.num_rows);
  inputs.data = inputs_.Get(inputs.num_rows * InputBytes(weights));
  return inputs;
}

void MatMulRunner::Multiply(const MatMulOp& op, Rows x) {
  const MatrixView& weights = ViewOf(*op.weights);
  const Rows out{op.out.data, op.x.num_rows, weights.num_rows, op.out.stride, op.out.dtype};
  if (out.num_rows == 0 || out.num_cols == 0) return;
  if (weights.input_order != nullptr) {
    const Rows gathered = Inputs(op).Slice(x.num_rows, x.num_rows);
    LaunchInputGather(weights, x, gathered, stream_);
    x = gathered;
  }
  const float* const bias = op.bias.row(0);
  const ProductView product{x, weights, bias, op.mode, out};
  if (HasSlices(weights) && x.num_rows <= kMaxStreamedRows) {
    return LaunchStreamedProduct(product, stream_);
  }
  if (weights.is_quantized) return MultiplyQuantized(product, Inputs(op));

  if (bias != nullptr) LaunchBias(bias, op.mode, out, stream_);
  const Rows rows{const_cast<std::byte*>(weights.data), weights.num_rows, weights.num_cols,
                  weights.num_cols, x.dtype};
  cublas_.Multiply(x, rows, weights.num_cols, bias != nullptr || op.mode == WriteMode::kAdd, out);
}

void MatMulRunner::MultiplyQuantized(const ProductView& product, Rows spare_inputs) {
  SumScratch scratch{.num_processors = device_.num_processors};
  scratch.data = sums_.Get<float>(scratch.num_floats());
  if (fp8_ && Fp8Multiplier::Takes(product.weights) && fp8_->Multiply(product, scratch)) return;
  if (product.x.num_rows <= kTileRows) return LaunchTiledProduct(product, scratch, stream_);
  if (uses_warpgroups_) return LaunchWarpgroupsProduct(product, spare_inputs, scratch, stream_);
  LaunchWideProduct(product, scratch, stream_);
}

}  // namespace kvrelay::cuda
