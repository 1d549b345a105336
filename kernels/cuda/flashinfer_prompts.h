#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cuda/attention_launches.h"
#include "kernels/cuda/flashinfer_kernel.h"

namespace kvrelay::cuda {

// FlashInfer's share of a batch: the long chunks of prompts. It takes nothing unless the shape is
// among the stream's KernelFeatures::flashinfer_shapes.
class FlashInferPrompts {
 public:
  // A shorter chunk gains more from our kernels, which cut its KV among many blocks.
  static constexpr int kMinRows = 128;

  // Whether the kernel computes all that `spec` asks for.
  static bool Supports(const AttentionSpec& spec) {
    return spec.score_cap == 0 && spec.sinks.empty();
  }

  // The arguments are those of CreateCudaAttention(). `spec` must outlive this.
  FlashInferPrompts(const AttentionSpec& spec, const Stream& stream, Uploader& uploader,
                    int num_processors)
      : spec_(spec), stream_(stream), uploader_(uploader), num_processors_(num_processors) {}

  void Reserve(const PassLimits& limits);

  // Chooses its sequences, and uploads their lists. It takes none if a graph may follow the plan.
  void Plan(const PagedBatch& batch, const KvGeometry& geometry, bool may_replay);
  bool Takes(int sequence) const;

  // Writes the results of its sequences. It may also overwrite those of the sequences between them,
  // so it must be queued before the other kernels.
  void Launch(const AttentionView& view);

 private:
  int width() const { return spec_.num_heads * spec_.head_dim; }
  // Converted queries have a gap between rows, as those of a model do, so that the start-up check
  // also covers the stride.
  int converted_stride() const { return width() + kAccessBytes; }
  int TilesIn(int num_rows) const;

  bool MayServe(const KvGeometry& geometry) const;
  void ChooseSequences(const PagedBatch& batch, int page_size);
  void UploadLists(const PagedBatch& batch);

  const AttentionSpec& spec_;
  const Stream& stream_;
  Uploader& uploader_;
  const int num_processors_;

  std::vector<int32_t> lists_;  // All of the call's, one after another.
  Scratch device_lists_{stream_};
  // For queries and results that the kernel cannot use where they are.
  Scratch converted_queries_{stream_};
  Scratch converted_out_{stream_};

  // The latest plan.
  std::vector<int> sequences_;  // Ascending.
  int first_row_ = 0;           // Of the first of them.
  int end_row_ = 0;             // Of the last.
  FlashInferCall call_;
};

}  // namespace kvrelay::cuda
