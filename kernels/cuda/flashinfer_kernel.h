// FlashInfer's kernel for causal attention over paged KV, behind plain arrays. A build has one of
// three definitions: flashinfer_kernel.cu, flashinfer_absent.cc, or the emulation's stand-in.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/dtype.h"

namespace kvrelay::cuda {

// A tile is this many consecutive queries of one sequence and one KV head, counted as
// [row][query head of that KV head]. A thread block takes one tile.
inline constexpr int kFlashInferTileQueries = 128;

// All pointers are to device memory. Queries, KV and results have the type `dtype`, and each of
// their heads is aligned to 16 bytes. Strides count elements.
struct FlashInferCall {
  DType dtype = DType::kF16;
  int num_heads = 0;  // Of queries.
  int num_kv_heads = 0;
  int head_dim = 0;
  float score_scale = 0;
  int window_left = -1;  // How many slots before its own a row sees, or -1 for all of them.

  void* queries = nullptr;  // [row][head][head_dim]
  int query_stride = 0;     // From row to row.
  void* out = nullptr;      // [row][head][head_dim], dense. Only the tiles' queries are written.

  // Each is [page][slot][KV head][head_dim]. The kernel reads no slot past a sequence's last, and
  // none before the window of a tile's first row.
  void* keys = nullptr;
  void* values = nullptr;
  int page_size = 0;
  int64_t page_stride = 0;

  // As in PagedBatch. The kernel looks ahead in `kv_indices`, as far as the end of the whole list.
  int num_sequences = 0;
  int32_t* qo_indptr = nullptr;
  int32_t* kv_indptr = nullptr;
  int32_t* kv_indices = nullptr;
  int32_t* kv_last_page_len = nullptr;

  // The work. A sequence that has no tile here is left alone.
  int num_tiles = 0;
  int32_t* tile_sequences = nullptr;  // [num_tiles]
  int32_t* tile_indices = nullptr;    // [num_tiles] among the tiles of that sequence

  // The kernel can also cut a tile along its KV. We never ask for that, but it reads these anyway.
  int32_t* kv_chunk_indices = nullptr;  // [num_tiles] zeros
  int32_t* kv_chunk_size = nullptr;     // [1] positive, since it is a divisor
};

// Such as "0.5.3", or null if this build has no FlashInfer.
const char* FlashInferVersion();

// Whether a build with FlashInfer has its kernel for such KV.
constexpr bool FitsFlashInfer(int head_dim, DType dtype) {
  return (head_dim == 64 || head_dim == 128) && (dtype == DType::kF16 || dtype == DType::kBF16);
}

// Queues the kernel, which starts once the stream's earlier work has ended. It needs no workspace.
// The stream's device must be the calling thread's.
cudaError_t LaunchFlashInfer(const FlashInferCall& call, cudaStream_t stream);

}  // namespace kvrelay::cuda
