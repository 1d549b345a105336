// The only file that includes FlashInfer's headers, and the only one that the emulation cannot run.
//
// It launches the kernel itself. FlashInfer's own launcher would compile it for every length of KV
// step, although the supported GPUs need only two.
#include <flashinfer/attention/default_prefill_params.cuh>
#include <flashinfer/attention/prefill.cuh>

#include "kernels/cuda/flashinfer_kernel.h"

namespace kvrelay::cuda {
namespace {

template <typename T>
using Params = flashinfer::BatchPrefillPagedParams<T, T, T, int32_t>;

using WindowedSoftmax =
    flashinfer::DefaultAttention</*use_custom_mask=*/false, /*use_sliding_window=*/true,
                                 /*use_logits_soft_cap=*/false, /*use_alibi=*/false>;

// The kernel takes -50,000 for minus infinity, in scores that have not been scaled yet, and gives
// zeros for a head that has no score above that. Queries and keys with large biases can get there.
// So the scores are divided by this power of two, which the scale gives back. With a far larger
// one, the rounding error of a masked score could overflow the exponential.
constexpr float kScoreDivisor = 256;

struct WideRangeSoftmax : WindowedSoftmax {
  using WindowedSoftmax::WindowedSoftmax;

  template <typename Params, typename... Indices>
  __device__ float LogitsTransform(const Params& /*params*/, float score, Indices... /*indices*/) {
    return score * (1 / kScoreDivisor);
  }
};

// The kernel takes `kStepSlots` of the KV at a time. It counts lengths in fragments of 16.
template <typename T, int kHeadDim, int kStepSlots>
using Traits = flashinfer::KernelTraits<
    flashinfer::MaskMode::kCausal, kFlashInferTileQueries,
    flashinfer::get_num_mma_q(kFlashInferTileQueries), kStepSlots / 16, kHeadDim / 16,
    kHeadDim / 16, flashinfer::get_num_warps_q(kFlashInferTileQueries),
    flashinfer::get_num_warps_kv(kFlashInferTileQueries), flashinfer::PosEncodingMode::kNone, T, T,
    T, float, int32_t, WideRangeSoftmax>;

template <typename T>
Params<T> ParamsOf(const FlashInferCall& call) {
  const int64_t kv_strides[] = {call.page_stride, call.num_kv_heads * call.head_dim, call.head_dim};
  Params<T> params;
  params.paged_kv = flashinfer::paged_kv_t<T, int32_t>(
      call.num_kv_heads, call.page_size, call.head_dim, call.num_sequences,
      flashinfer::QKVLayout::kNHD, static_cast<T*>(call.keys), static_cast<T*>(call.values),
      kv_strides, call.kv_indices, call.kv_indptr, call.kv_last_page_len);
  params.q = static_cast<T*>(call.queries);
  params.q_indptr = call.qo_indptr;
  params.q_stride_n = call.query_stride;
  params.q_stride_h = call.head_dim;
  params.o = static_cast<T*>(call.out);
  params.o_indptr = call.qo_indptr;
  params.num_qo_heads = call.num_heads;
  params.group_size = flashinfer::uint_fastdiv(call.num_heads / call.num_kv_heads);
  params.sm_scale = call.score_scale * kScoreDivisor;
  params.window_left = call.window_left;
  params.padded_batch_size = call.num_tiles;
  params.request_indices = call.tile_sequences;
  params.qo_tile_indices = call.tile_indices;
  params.partition_kv = false;
  params.kv_tile_indices = call.kv_chunk_indices;
  params.kv_chunk_size_ptr = call.kv_chunk_size;
  return params;
}

template <typename T, int kHeadDim, int kStepSlots>
cudaError_t LaunchInstance(const FlashInferCall& call, cudaStream_t stream) {
  using Instance = Traits<T, kHeadDim, kStepSlots>;
  static_assert(!Instance::IsInvalid());
  constexpr int kSharedBytes = sizeof(typename Instance::SharedStorage);
  const auto kernel = flashinfer::BatchPrefillWithPagedKVCacheKernel<Instance, Params<T>>;
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (error != cudaSuccess) return error;
  const cudaLaunchConfig_t config{
      dim3(call.num_tiles, 1, call.num_kv_heads),
      dim3(flashinfer::WARP_SIZE, Instance::NUM_WARPS_Q, Instance::NUM_WARPS_KV), kSharedBytes,
      stream};
  return cudaLaunchKernelEx(&config, kernel, ParamsOf<T>(call));
}

template <typename T>
cudaError_t LaunchForType(const FlashInferCall& call, cudaStream_t stream) {
  if (call.head_dim == 64) return LaunchInstance<T, 64, 64>(call, stream);
  int device = 0, shared_bytes = 0;
  cudaError_t error = cudaGetDevice(&device);
  if (error != cudaSuccess) return error;
  error =
      cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  if (error != cudaSuccess) return error;
  // Two blocks should fit on a multiprocessor. On sm_86 and sm_89 that takes the shorter step.
  constexpr int kLongStepBytes = sizeof(typename Traits<T, 128, 64>::SharedStorage);
  return shared_bytes >= 2 * kLongStepBytes ? LaunchInstance<T, 128, 64>(call, stream)
                                            : LaunchInstance<T, 128, 32>(call, stream);
}

}  // namespace

const char* FlashInferVersion() { return KVRELAY_FLASHINFER_VERSION; }

cudaError_t LaunchFlashInfer(const FlashInferCall& call, cudaStream_t stream) {
  if (!FitsFlashInfer(call.head_dim, call.dtype)) return cudaErrorNotSupported;
  return call.dtype == DType::kF16 ? LaunchForType<__half>(call, stream)
                                   : LaunchForType<__nv_bfloat16>(call, stream);
}

}  // namespace kvrelay::cuda
