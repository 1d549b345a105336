#include "kernels/cuda/cuda_attention.h"

#include <algorithm>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/cuda/cuda_kv_store.h"

namespace kvrelay::cuda {
namespace {

constexpr int kBlocksPerProcessor = 4;
constexpr int kMaxSplits = 32;

std::vector<float> AllFrequencies(const RopeSpec& rope) {
  std::vector<float> all = rope.frequencies;
  all.insert(all.end(), rope.long_frequencies.begin(), rope.long_frequencies.end());
  return all;
}

// One RoPE on the device, with its cosines and sines for the rows of the latest plan.
class DeviceRope {
 public:
  DeviceRope(const RopeSpec& rope, const Stream& stream, Uploader& uploader)
      : frequencies_(stream),
        cos_sin_(stream),
        view_(RopeView::Of(rope, uploader.Send<float>(AllFrequencies(rope), frequencies_))) {}

  void Reserve(int64_t num_rows) { cos_sin_.Fix<float>(2 * num_rows * view_.num_frequencies); }

  void Plan(const RowPlace* rows, int num_rows, const Stream& stream) {
    planned_cos_sin_ = cos_sin_.Get<float>(int64_t{2} * num_rows * view_.num_frequencies);
    LaunchRopeCosSin(view_, rows, num_rows, planned_cos_sin_, stream);
  }

  void RotateAndStore(const AttentionView& view, const Stream& stream) const {
    LaunchRotateAndStore(view, planned_cos_sin_, view_.num_frequencies, stream);
  }

 private:
  Scratch frequencies_;
  Scratch cos_sin_;
  const RopeView view_;
  float* planned_cos_sin_ = nullptr;
};

// The kernels' arguments depend only on the number of rows. Everything else is in lists on the
// device, so a replayed graph follows the latest plan.
class CudaAttention final : public Attention {
 public:
  CudaAttention(AttentionSpec spec, const Stream& stream, Uploader& uploader, int num_processors)
      : spec_(std::move(spec)),
        stream_(stream),
        uploader_(uploader),
        num_wanted_blocks_(kBlocksPerProcessor * num_processors) {
    for (const RopeSpec& rope : spec_.ropes) ropes_.emplace_back(rope, stream, uploader);
  }

  void Reserve(const PassLimits& limits) override {
    const int64_t num_rows = limits.num_rows;
    device_pages_.Fix<PageId>(limits.num_pages);
    device_rows_.Fix<RowPlace>(num_rows);
    device_singles_.Fix<int32_t>(num_rows);
    device_tiles_.Fix<QueryTile>(limits.num_sequences + num_rows * group_size() / kTileQueries);
    partials_.Fix<float>(
        PartialsFor(std::max<int64_t>(num_rows, num_wanted_blocks_ / spec_.num_kv_heads)));
    for (DeviceRope& rope : ropes_) rope.Reserve(num_rows);
  }

  void Plan(const PagedBatch& batch, KvStore& store) override {
    store_ = &static_cast<CudaKvStore&>(store);
    const PoolLayout& layout = store.geometry().layout;
    CheckContiguity(batch, layout);
    store_->Require(batch.kv_indices);
    Divide(batch);
    store_->MakeWait(stream_);
    while (std::ssize(stored_) < store.geometry().num_layers) stored_.emplace_back();
    view_ = {
        .pages = layout.has_extents() ? nullptr : uploader_.Send(batch.kv_indices, device_pages_),
        .rows = uploader_.Send<RowPlace>(rows_, device_rows_),
        .num_heads = spec_.num_heads,
        .score_scale = spec_.score_scale,
        .score_cap = spec_.score_cap};
    planned_tiles_ = uploader_.Send<QueryTile>(tiles_, device_tiles_);

    // Sequences are cut only as far as it takes to fill the device.
    const int num_singles = std::ssize(singles_), num_rows = std::ssize(rows_);
    const int num_splits = std::clamp(
        num_wanted_blocks_ / std::max(1, num_singles * spec_.num_kv_heads), 1, kMaxSplits);
    planned_singles_ = {uploader_.Send<int32_t>(singles_, device_singles_), num_singles, num_splits,
                        partials_.Get<float>(PartialsFor(int64_t{num_singles} * num_splits))};
    for (DeviceRope& rope : ropes_) rope.Plan(view_.rows, num_rows, stream_);
  }

  void RotateAndStore(int layer, Rows qkv) override {
    view_.kv = store_->Layer(layer);
    view_.queries = qkv;
    ropes_[spec_.RopeIndexOf(layer)].RotateAndStore(view_, stream_);
    if (!stream_.is_capturing()) stored_[layer].Record(stream_);
  }

  void AwaitStored(int layer) override { stored_[layer].Wait(); }

  void Attend(int layer, int window, Rows queries, Rows out) override {
    view_.kv = store_->Layer(layer);
    view_.window = window;
    view_.queries = queries;
    view_.out = out;
    LaunchTiledAttention(view_, planned_tiles_, std::ssize(tiles_), stream_);
    LaunchSplitAttention(view_, planned_singles_, stream_);
  }

 private:
  int group_size() const { return spec_.num_heads / spec_.num_kv_heads; }

  int64_t PartialsFor(int64_t num_segments) const {
    return num_segments * spec_.num_heads * PartialFloats(spec_.head_dim);
  }

  // Gives each row to a tile or to the list of single rows.
  void Divide(const PagedBatch& batch) {
    const int page_size = store_->geometry().page_size;
    // A tile cannot apply tree masks, so a batch with draft trees is run as single rows.
    const bool may_tile =
        FitsTensorCores(spec_.head_dim, store_->geometry().dtype) && batch.tree_masks.empty();
    const bool is_contiguous = store_->geometry().layout.has_extents();
    rows_.clear();
    singles_.clear();
    tiles_.clear();
    for (size_t s = 0; s < batch.kv_last_page_len.size(); ++s) {
      const int first = batch.qo_indptr[s], count = batch.qo_indptr[s + 1] - first;
      const int first_page = batch.kv_indptr[s], end_page = batch.kv_indptr[s + 1];
      const int num_past =
          (end_page - first_page - 1) * page_size + batch.kv_last_page_len[s] - count;
      const bool is_tiled = may_tile && count > 1;
      const int table = is_contiguous ? batch.kv_indices[first_page] : first_page;
      for (int i = 0; i < count; ++i) {
        const TreeMask mask{num_past + i, batch.HiddenFrom(first + i)};
        rows_.push_back({table, mask, batch.positions[first + i], batch.IsLong(first + i),
                         spec_.query_scaling.After(mask.size() - 1)});
        if (!is_tiled) singles_.push_back(first + i);
      }
      const int num_tiled = is_tiled ? count * group_size() : 0;
      for (int query = 0; query < num_tiled; query += kTileQueries) {
        tiles_.push_back({first, query, std::min(kTileQueries, num_tiled - query)});
      }
    }
  }

  const AttentionSpec spec_;
  const Stream& stream_;
  Uploader& uploader_;
  const int num_wanted_blocks_;
  std::deque<DeviceRope> ropes_;

  std::vector<RowPlace> rows_;
  std::vector<int32_t> singles_;
  std::vector<QueryTile> tiles_;
  std::deque<Event> stored_;  // [num_layers]
  Scratch device_pages_{stream_};
  Scratch device_rows_{stream_};
  Scratch device_singles_{stream_};
  Scratch device_tiles_{stream_};
  Scratch partials_{stream_};

  CudaKvStore* store_ = nullptr;
  AttentionView view_;
  const QueryTile* planned_tiles_ = nullptr;
  SingleRows planned_singles_;
};

}  // namespace

std::unique_ptr<Attention> CreateCudaAttention(const AttentionSpec& spec, const Stream& stream,
                                               Uploader& uploader, int num_processors) {
  if (spec.head_dim > kMaxHeadDim) {
    throw std::runtime_error("heads of " + std::to_string(spec.head_dim) +
                             " are too large for the CUDA back end; use --device cpu");
  }
  return std::make_unique<CudaAttention>(spec, stream, uploader, num_processors);
}

}  // namespace kvrelay::cuda
