#include "kernels/cuda/cuda_attention.h"

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/cuda/cuda_kv_store.h"

namespace kvrelay::cuda {
namespace {

constexpr int kMinStretchSlots = 64;
constexpr int kBlocksPerProcessor = 4;

class CudaAttention final : public Attention {
 public:
  CudaAttention(AttentionSpec spec, const Stream& stream, int num_processors)
      : spec_(std::move(spec)),
        stream_(stream),
        num_processors_(num_processors),
        rope_{frequencies_.Send<float>(spec_.rope_frequencies, stream),
              static_cast<int>(spec_.rope_frequencies.size()), spec_.rope_magnitude,
              spec_.rope_exact_from} {}

  void Plan(const PagedBatch& batch, KvStore& store) override {
    store_ = &static_cast<CudaKvStore&>(store);
    const int longest = Divide(batch);
    view_ = {.pages = sent_pages_.Send(batch.kv_indices, stream_),
             .rows = sent_rows_.Send<RowPlace>(rows_, stream_),
             .num_heads = spec_.num_heads,
             .score_scale = spec_.score_scale};
    device_singles_ = sent_singles_.Send<int32_t>(singles_, stream_);
    device_tiles_ = sent_tiles_.Send<QueryTile>(tiles_, stream_);

    // Sequences are cut only as far as it takes to fill the device.
    const int num_singles = std::ssize(singles_), num_rows = std::ssize(rows_);
    const int wanted =
        kBlocksPerProcessor * num_processors_ / std::max(1, num_singles * spec_.num_kv_heads);
    num_splits_ =
        std::max(1, std::min(wanted, (longest + kMinStretchSlots - 1) / kMinStretchSlots));
    partials_.Reserve(sizeof(float) * SplitScratchFloats(num_singles, spec_.num_heads,
                                                         spec_.head_dim, num_splits_));
    turns_.Reserve(sizeof(float) * 2 * rope_.num_frequencies * num_rows);
    LaunchRopeTurns(rope_, view_.rows, num_rows, turns_.data<float>(), stream_);
  }

  void RotateAndStore(int layer, Rows qkv) override {
    view_.kv = store_->Layer(layer);
    view_.queries = qkv;
    LaunchRotateAndStore(view_, turns_.data<float>(), rope_.num_frequencies, stream_);
    store_->MarkWritten(layer);
  }

  void Attend(int layer, int window, Rows queries, Rows out) override {
    view_.kv = store_->Layer(layer);
    view_.window = window;
    view_.queries = queries;
    view_.out = out;
    LaunchTiledAttention(view_, device_tiles_, std::ssize(tiles_), stream_);
    LaunchSplitAttention(view_, device_singles_, std::ssize(singles_), num_splits_,
                         partials_.data<float>(), stream_);
  }

 private:
  // Gives each row to a tile or to the list of single rows. Returns the longest sequence in that
  // list.
  int Divide(const PagedBatch& batch) {
    const KvGeometry& geometry = store_->geometry();
    const int group_size = spec_.num_heads / spec_.num_kv_heads;
    rows_.clear();
    singles_.clear();
    tiles_.clear();
    int longest = 0;
    for (size_t s = 0; s < batch.kv_last_page_len.size(); ++s) {
      const int first = batch.qo_indptr[s], end = batch.qo_indptr[s + 1];
      const int length = (batch.kv_indptr[s + 1] - batch.kv_indptr[s] - 1) * geometry.page_size +
                         batch.kv_last_page_len[s];
      const bool is_tiled = end - first > 1 && HasTiledAttention(spec_.head_dim, geometry.dtype);
      for (int row = first; row < end; ++row) {
        rows_.push_back({batch.kv_indptr[s], length - (end - row), batch.positions[row]});
        if (!is_tiled) singles_.push_back(row);
      }
      const int num_tiled = is_tiled ? (end - first) * group_size : 0;
      for (int query = 0; query < num_tiled; query += kTileQueries) {
        tiles_.push_back({first, query, std::min(kTileQueries, num_tiled - query)});
      }
      if (!is_tiled) longest = std::max(longest, length);
    }
    return longest;
  }

  const AttentionSpec spec_;
  const Stream& stream_;
  const int num_processors_;
  DeviceList frequencies_;
  const RopeView rope_;

  CudaKvStore* store_ = nullptr;
  std::vector<RowPlace> rows_;
  std::vector<int32_t> singles_;
  std::vector<QueryTile> tiles_;
  DeviceList sent_pages_, sent_rows_, sent_singles_, sent_tiles_;
  const int32_t* device_singles_ = nullptr;
  const QueryTile* device_tiles_ = nullptr;
  AttentionView view_;
  int num_splits_ = 1;
  DeviceMemory partials_;
  DeviceMemory turns_;
};

}  // namespace

std::unique_ptr<Attention> CreateCudaAttention(const AttentionSpec& spec, const Stream& stream,
                                               int num_processors) {
  if (spec.head_dim > kMaxHeadDim) {
    throw std::runtime_error("heads of " + std::to_string(spec.head_dim) +
                             " are too large for the CUDA back end; use --device cpu");
  }
  stream.Bind();
  return std::make_unique<CudaAttention>(spec, stream, num_processors);
}

}  // namespace kvrelay::cuda
