#include "kernels/cuda/cuda_attention.h"

#include <algorithm>
#include <deque>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "kernels/cuda/cuda_kv_store.h"
#include "kernels/cuda/flashinfer_prompts.h"
#include "kernels/cuda/segment_planner.h"

namespace kvrelay::cuda {
namespace {

// How finely a kernel's work is cut. A block should run for a few of its tiles, and there should be
// twice as many blocks as the device runs at a time.
struct Cut {
  int min_slots;
  int blocks_per_processor;
};
constexpr Cut kNarrowCut = {96, 6};
constexpr Cut kWideCut = {256, 2};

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

// One of the attention kernels, with its share of the latest plan.
class SegmentKernel {
 public:
  using Launcher = void (*)(const SegmentWork&, const Stream&);

  SegmentKernel(Launcher launcher, const SegmentSizes& sizes, const Stream& stream)
      : launcher_(launcher), planner_(sizes), device_segments_(stream) {}

  SegmentPlanner& planner() { return planner_; }

  void Reserve(int num_rows) {
    device_segments_.Fix<Segment>(planner_.sizes().MaxSegments(num_rows));
  }

  // If it `pads`, the length of the list depends only on the number of rows.
  void Plan(std::span<RowPlace> rows, int page_size, bool pads, Uploader& uploader) {
    const std::span<const Segment> planned = planner_.Plan(rows, page_size);
    segments_.assign(planned.begin(), planned.end());
    if (pads) segments_.resize(planner_.sizes().MaxSegments(std::ssize(rows)));
    uploaded_ = uploader.Send<Segment>(segments_, device_segments_);
  }

  void Launch(const AttentionView& view, const Stream& stream) const {
    launcher_({view, uploaded_, static_cast<int>(segments_.size())}, stream);
  }

 private:
  const Launcher launcher_;
  SegmentPlanner planner_;
  std::vector<Segment> segments_;
  Scratch device_segments_;
  const Segment* uploaded_ = nullptr;
};

// For the batches that Backend::Capture() lets a graph follow, the kernels' arguments depend only
// on the number of rows. Everything else is in lists on the device.
class CudaAttention final : public Attention {
 public:
  CudaAttention(AttentionSpec spec, const Stream& stream, Uploader& uploader, int num_processors)
      : spec_(std::move(spec)),
        stream_(stream),
        uploader_(uploader),
        plain_(LaunchPlainAttention, SizesFor(kPlainQueries, kNarrowCut, num_processors), stream),
        warps_(LaunchWarpsAttention, SizesFor(kWarpsQueries, kNarrowCut, num_processors), stream),
        warpgroups_(LaunchWarpgroupsAttention,
                    SizesFor(kWarpgroupsQueries, kWideCut, num_processors), stream),
        flashinfer_(spec_, stream, uploader, num_processors) {
    for (const RopeSpec& rope : spec_.ropes) ropes_.emplace_back(rope, stream, uploader);
    if (!spec_.sinks.empty()) sinks_ = uploader.Send<float>(spec_.sinks, device_sinks_);
  }

  void Reserve(const PassLimits& limits) override {
    max_logit_rows_ = limits.num_sequences;
    device_pages_.Fix<PageId>(limits.num_pages);
    device_rows_.Fix<RowPlace>(limits.num_rows);
    for (SegmentKernel* kernel : {&plain_, &warps_, &warpgroups_}) kernel->Reserve(limits.num_rows);
    flashinfer_.Reserve(limits);
    // The plain kernel needs less than the warps do, and no row goes to two kernels.
    const SegmentSizes& wide = warpgroups_.planner().sizes();
    partials_.Fix<float>(FloatsIn(warps_.planner().sizes().MaxPartials(limits.num_rows) +
                                  wide.num_wanted * std::min(limits.num_rows, wide.max_rows)));
    for (DeviceRope& rope : ropes_) rope.Reserve(limits.num_rows);
  }

  void Plan(const PagedBatch& batch, KvStore& store) override {
    store_ = &static_cast<CudaKvStore&>(store);
    const KvGeometry& geometry = store.geometry();
    CheckContiguity(batch, geometry.layout);
    store_->Require(batch.kv_indices);
    store_->MakeWait(stream_);
    while (std::ssize(stored_) < geometry.num_layers) stored_.emplace_back();

    // A graph may follow this plan only if every row has logits, which rules out a large batch.
    const bool may_replay =
        std::ssize(batch.positions) <= max_logit_rows_ &&
        (batch.kv_last_page_len.size() == batch.positions.size() || !batch.tree_masks.empty());
    general_ = FitsWarps(spec_.head_dim, geometry.dtype) ? &warps_ : &plain_;
    flashinfer_.Plan(batch, geometry, may_replay);
    ListRows(batch, /*uses_warpgroups=*/!may_replay && stream_.features().has_warpgroups &&
                        FitsWarpgroups(spec_.head_dim, geometry.dtype));
    general_->Plan(rows_, geometry.page_size, /*pads=*/may_replay, uploader_);
    warpgroups_.Plan(rows_, geometry.page_size, /*pads=*/false, uploader_);
    const int num_partials = PlacePartials();
    if (may_replay) num_merged_rows_ = std::ssize(rows_);

    view_ = {.page_size = Divisor(geometry.page_size),
             .pages = geometry.layout.has_extents()
                          ? nullptr
                          : uploader_.Send(batch.kv_indices, device_pages_),
             .rows = uploader_.Send<RowPlace>(rows_, device_rows_),
             .num_heads = spec_.num_heads,
             .group_size = group_size(),
             .score_scale = spec_.score_scale,
             .score_cap = spec_.score_cap,
             .partials = partials_.Get<float>(FloatsIn(num_partials))};
    for (DeviceRope& rope : ropes_) rope.Plan(view_.rows, std::ssize(rows_), stream_);
  }

  void RotateAndStore(int layer, Rows qkv) override {
    view_.kv = store_->Layer(layer);
    view_.queries = qkv;
    ropes_[spec_.RopeIndexOf(layer)].RotateAndStore(view_, stream_);
    if (!stream_.is_capturing()) stored_[layer].Record(stream_);
  }

  void RotateQueries(int layer, Rows queries) override {
    view_.kv = {.heads = {.head_dim = spec_.head_dim}, .num_heads = 0};
    view_.queries = queries;
    ropes_[spec_.RopeIndexOf(layer)].RotateAndStore(view_, stream_);
  }

  void AwaitStored(int layer) override { stored_[layer].Wait(); }

  void Attend(int layer, int window, Rows queries, Rows out) override {
    view_.kv = store_->Layer(layer);
    view_.window = window;
    view_.sinks = sinks_ == nullptr ? nullptr : sinks_ + layer * spec_.num_heads;
    view_.queries = queries;
    view_.out = out;
    flashinfer_.Launch(view_);
    warpgroups_.Launch(view_, stream_);
    general_->Launch(view_, stream_);
    LaunchMerge(view_, num_merged_rows_, stream_);
  }

 private:
  int group_size() const { return spec_.num_heads / spec_.num_kv_heads; }

  SegmentSizes SizesFor(int block_queries, const Cut& cut, int num_processors) const {
    return {
        .max_rows = std::max(1, block_queries / group_size()),
        .min_slots = cut.min_slots,
        .num_wanted = std::max(1, cut.blocks_per_processor * num_processors / spec_.num_kv_heads)};
  }

  int64_t FloatsIn(int64_t num_partials) const {
    return num_partials * spec_.num_heads * PartialFloats(spec_.head_dim);
  }

  // Fills `rows_`, and gives each sequence to a kernel.
  void ListRows(const PagedBatch& batch, bool uses_warpgroups) {
    const int page_size = store_->geometry().page_size;
    const bool is_contiguous = store_->geometry().layout.has_extents();
    rows_.clear();
    for (size_t s = 0; s < batch.kv_last_page_len.size(); ++s) {
      const int first = batch.qo_indptr[s], count = batch.qo_indptr[s + 1] - first;
      const int first_page = batch.kv_indptr[s], end_page = batch.kv_indptr[s + 1];
      const int num_past =
          (end_page - first_page - 1) * page_size + batch.kv_last_page_len[s] - count;
      const int table = is_contiguous ? batch.kv_indices[first_page] : first_page;
      for (int i = 0; i < count; ++i) {
        const TreeMask mask{num_past + i, batch.HiddenFrom(first + i)};
        rows_.push_back({table, mask, batch.positions[first + i], batch.IsLong(first + i),
                         spec_.query_scaling.After(mask.size() - 1)});
      }
      if (flashinfer_.Takes(static_cast<int>(s))) {
        // Its results are whole, so the merge leaves them alone.
        for (RowPlace& row : std::span(rows_).last(count)) row.num_partials = 1;
        continue;
      }
      const bool is_wide = uses_warpgroups && count * group_size() > kWarpsQueries;
      (is_wide ? warpgroups_ : *general_)
          .planner()
          .Add(first, count, batch.kv_indices.subspan(first_page, num_past / page_size));
    }
  }

  // Gives room to the rows that are in several segments. Returns how many partial results they
  // have.
  int PlacePartials() {
    int count = 0;
    num_merged_rows_ = 0;
    for (int row = 0; row < std::ssize(rows_); ++row) {
      if (rows_[row].num_partials == 1) continue;
      rows_[row].first_partial = std::exchange(count, count + rows_[row].num_partials);
      num_merged_rows_ = row + 1;
    }
    return count;
  }

  const AttentionSpec spec_;
  const Stream& stream_;
  Uploader& uploader_;
  std::deque<DeviceRope> ropes_;
  SegmentKernel plain_;
  SegmentKernel warps_;
  SegmentKernel warpgroups_;
  FlashInferPrompts flashinfer_;

  int max_logit_rows_ = 0;
  std::vector<RowPlace> rows_;
  std::deque<Event> stored_;  // [num_layers]
  Scratch device_sinks_{stream_};
  const float* sinks_ = nullptr;
  Scratch device_pages_{stream_};
  Scratch device_rows_{stream_};
  Scratch partials_{stream_};

  // The latest plan.
  CudaKvStore* store_ = nullptr;
  AttentionView view_;
  SegmentKernel* general_ = nullptr;  // Takes all that `flashinfer_` and `warpgroups_` do not.
  int num_merged_rows_ = 0;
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
