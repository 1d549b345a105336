// A stand-in for FlashInfer's kernel, written from the meaning of the arrays in FlashInferCall. It
// ends the process if a call breaks a rule on which the real kernel relies without a check.
//
// Its planted faults: "flashinfer_refuses" fails the launch, and "flashinfer_traps" the device.
// "flashinfer_ignores_" followed by "pages", "history", "window" or "stride" gives wrong results,
// and followed by "length" it adds the rest of the last page's values with a weight of zero.
#include <algorithm>
#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "kernels/cuda/flashinfer_kernel.h"
#include "tests/cuda/emulation/device.h"

namespace kvrelay::emulation {
namespace {

class FlashInferRun {
 public:
  explicit FlashInferRun(const cuda::FlashInferCall& call)
      : call_(call), group_size_(call.num_heads / call.num_kv_heads) {}

  void Run() const {
    CheckLists();
    std::set<std::pair<int, int>> tiles;
    for (int i = 0; i < call_.num_tiles; ++i) {
      const int s = call_.tile_sequences[i], tile = call_.tile_indices[i];
      Require(s >= 0 && s < call_.num_sequences, "a tile of no sequence");
      Require(call_.kv_chunk_indices[i] == 0, "a tile that is cut along its KV");
      Require(tiles.emplace(s, tile).second, "the same tile twice");
      const int first = tile * cuda::kFlashInferTileQueries;
      const int end = std::min(first + cuda::kFlashInferTileQueries, NumRows(s) * group_size_);
      Require(first >= 0 && first < end, "a tile without queries");
      for (int query = first; query < end; ++query) {
        counts.num_flashinfer_rows += query % group_size_ == 0;
        for (int kv_head = 0; kv_head < call_.num_kv_heads; ++kv_head) {
          Attend(s, query / group_size_, kv_head * group_size_ + query % group_size_);
        }
      }
    }
  }

 private:
  static void Require(bool holds, const char* otherwise) {
    if (!holds) Fail(std::string("FlashInfer was given ") + otherwise);
  }

  int NumRows(int s) const { return call_.qo_indptr[s + 1] - call_.qo_indptr[s]; }
  int NumPages(int s) const { return call_.kv_indptr[s + 1] - call_.kv_indptr[s]; }
  int NumSlots(int s) const {
    return (NumPages(s) - 1) * call_.page_size + call_.kv_last_page_len[s];
  }

  void CheckLists() const {
    const auto require_list = [](const int32_t* list, int count) {
      RequireDeviceMemory(list, count * sizeof(int32_t), "a list for FlashInfer");
    };
    require_list(call_.qo_indptr, call_.num_sequences + 1);
    require_list(call_.kv_indptr, call_.num_sequences + 1);
    require_list(call_.kv_indices, call_.kv_indptr[call_.num_sequences]);
    require_list(call_.kv_last_page_len, call_.num_sequences);
    require_list(call_.tile_sequences, call_.num_tiles);
    require_list(call_.tile_indices, call_.num_tiles);
    require_list(call_.kv_chunk_indices, call_.num_tiles);
    require_list(call_.kv_chunk_size, 1);
    Require(*call_.kv_chunk_size > 0, "a chunk size that is not positive");
    for (int s = 0; s < call_.num_sequences; ++s) {
      const int last_page_len = call_.kv_last_page_len[s];
      Require(last_page_len >= 1 && last_page_len <= call_.page_size, "a wrong last page");
      Require(NumRows(s) >= 0 && NumRows(s) <= NumSlots(s), "more rows than slots");
    }
  }

  std::byte* HeadAt(void* base, int64_t offset) const {
    std::byte* const head = static_cast<std::byte*>(base) + offset * SizeOf(call_.dtype);
    Require(reinterpret_cast<uintptr_t>(head) % 16 == 0, "a misaligned head");
    return head;
  }

  std::vector<float> Read(const std::byte* head) const {
    std::vector<float> values(call_.head_dim);
    Convert(head, call_.dtype, values.data(), DType::kF32, values.size());
    return values;
  }

  std::vector<float> ReadKv(void* base, int s, int slot, int kv_head) const {
    const int entry = call_.kv_indptr[s] + slot / call_.page_size;
    const int page = ignores_pages_ ? entry : call_.kv_indices[entry];
    const int64_t head = int64_t{slot % call_.page_size} * call_.num_kv_heads + kv_head;
    return Read(HeadAt(base, page * call_.page_stride + head * call_.head_dim));
  }

  void Attend(int s, int row_in_sequence, int head) const {
    const int dim = call_.head_dim, kv_head = head / group_size_;
    const int64_t row = call_.qo_indptr[s] + row_in_sequence,
                  width = int64_t{call_.num_heads} * dim;
    const int64_t stride = ignores_stride_ ? width : call_.query_stride;
    const std::byte* const query_head = HeadAt(call_.queries, row * stride + int64_t{head} * dim);
    std::byte* const out = HeadAt(call_.out, row * width + int64_t{head} * dim);
    RequireDeviceMemory(query_head, dim * SizeOf(call_.dtype), "FlashInfer's queries");
    RequireDeviceMemory(out, dim * SizeOf(call_.dtype), "FlashInfer's results");
    const std::vector<float> query = Read(query_head);

    const int last = row_in_sequence + (ignores_history_ ? 0 : NumSlots(s) - NumRows(s));
    const bool has_window = call_.window_left >= 0 && !ignores_window_;
    const int first = has_window ? std::max(0, last - call_.window_left) : 0;
    std::vector<float> scores;
    for (int slot = first; slot <= last; ++slot) {
      const std::vector<float> key = ReadKv(call_.keys, s, slot, kv_head);
      float score = 0;
      for (int d = 0; d < dim; ++d) score += query[d] * key[d];
      scores.push_back(score * call_.score_scale);
    }
    if (ignores_length_) scores.resize(NumPages(s) * call_.page_size - first, -INFINITY);
    const float largest = std::ranges::max(scores);
    std::vector<float> sums(dim);
    float total = 0;
    for (int i = 0; i < std::ssize(scores); ++i) {
      const float weight = std::exp(scores[i] - largest);
      const std::vector<float> value = ReadKv(call_.values, s, first + i, kv_head);
      for (int d = 0; d < dim; ++d) sums[d] += weight * value[d];
      total += weight;
    }
    for (float& sum : sums) sum /= total;
    Convert(sums.data(), DType::kF32, out, call_.dtype, sums.size());
  }

  const cuda::FlashInferCall call_;
  const int group_size_;
  const bool ignores_pages_ = HasFault("flashinfer_ignores_pages");
  const bool ignores_history_ = HasFault("flashinfer_ignores_history");
  const bool ignores_window_ = HasFault("flashinfer_ignores_window");
  const bool ignores_stride_ = HasFault("flashinfer_ignores_stride");
  const bool ignores_length_ = HasFault("flashinfer_ignores_length");
};

}  // namespace
}  // namespace kvrelay::emulation

namespace kvrelay::cuda {

const char* FlashInferVersion() { return "(emulated)"; }

cudaError_t LaunchFlashInfer(const FlashInferCall& call, cudaStream_t stream) {
  if (!FitsFlashInfer(call.head_dim, call.dtype)) return cudaErrorNotSupported;
  if (call.num_tiles <= 0) return cudaErrorInvalidConfiguration;
  if (emulation::HasFault("flashinfer_refuses")) return cudaErrorNoKernelImageForDevice;
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(stream, &capture);
  if (capture != cudaStreamCaptureStatusNone) {
    emulation::Fail("a graph would fix the number of FlashInfer's tiles");
  }
  emulation::Enqueue(stream, [call] { emulation::FlashInferRun(call).Run(); });
  return cudaSuccess;
}

}  // namespace kvrelay::cuda
