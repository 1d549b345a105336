#include "kernels/cpu/cpu_attention.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "kernels/cpu/attention_plan.h"
#include "kernels/cpu/block_table.h"
#include "kernels/cpu/cpu_kv_store.h"
#include "kernels/cpu/scratch.h"

namespace kvrelay {
namespace {

constexpr int kCyclesPerAngle = 100;  // A sine and a cosine.
constexpr int kCyclesPerStoredElement = 2;
constexpr int kMaxTaskSegments = 2 * kMaxTaskQueries;  // A tree with a leaf for each query.

class CpuAttention final : public Attention {
 public:
  CpuAttention(AttentionSpec spec, const KernelTable& kernels, InputForm bf16_form,
               ThreadPool& pool)
      : spec_(std::move(spec)),
        bf16_form_(bf16_form == InputForm::kBf16Pairs && spec_.head_dim % 2 != 0 ? InputForm::kBf16
                                                                                 : bf16_form),
        padded_dim_(RoundUp(spec_.head_dim, kernels.num_lanes)),
        kernels_(kernels),
        pool_(pool),
        workspaces_(pool.num_threads()),
        plan_(spec_, padded_dim_ / kernels.num_lanes, pool),
        cos_sin_(spec_.ropes.size()) {}

  void Plan(const PagedBatch& batch, KvStore& store) override {
    store_ = &static_cast<CpuKvStore&>(store);
    CheckContiguity(batch, store.geometry().layout);
    plan_.Build(batch, store.geometry().page_size);
    PlanRuns();
    ReserveWorkspaces();
    for (int rope = 0; rope < std::ssize(spec_.ropes); ++rope) PlanRope(rope, batch);
  }

  void RotateAndStore(int layer, Rows qkv) override {
    const int num_runs = static_cast<int>(runs_.size());
    if (num_runs == 0) return;
    const int64_t cycles = int64_t{kCyclesPerStoredElement} * qkv.num_cols * qkv.num_rows;
    pool_.ForEach(num_runs, cycles / num_runs,
                  [&](int run) { RotateAndStoreRun(layer, qkv, runs_[run]); });
  }

  void RotateQueries(int layer, Rows queries) override {
    pool_.ForEach(queries.num_rows, queries.num_cols,
                  [&](int row) { RotateQueriesOf(layer, row, queries.row(row)); });
  }

  void Attend(int layer, int window, Rows queries, Rows out) override {
    const auto run = [&](int job, int thread) {
      RunJob(plan_.jobs()[job], layer, window, queries, out, workspaces_[thread]);
    };
    const int num_jobs = static_cast<int>(plan_.jobs().size());
    if (pool_.NumTasksFor(plan_.cycles()) > 1) return pool_.Run(num_jobs, run);
    for (int job = 0; job < num_jobs; ++job) run(job, 0);
  }

 private:
  using Token = AttentionPlan::Token;
  using Job = AttentionPlan::Job;

  struct Workspace {
    BlockTable blocks;
    Scratch<float> packed_queries;
    Scratch<float> paired_chunk;
    Scratch<float> sums;
  };

  InputForm form() const {
    return store_->geometry().dtype == DType::kBF16 ? bf16_form_ : InputForm::kF32;
  }

  // The type in which new keys and values go to the store, which moves 16-bit ones fastest.
  DType staged_type() const {
    const DType dtype = store_->geometry().dtype;
    return HasScales(dtype) ? DType::kF32 : dtype;
  }

  void PlanRuns() {
    const std::span<const Token> tokens = plan_.tokens();
    runs_.clear();
    for (int row = 0; row < std::ssize(tokens); ++row) {
      const int slot = tokens[row].mask.slot;
      const bool continues = row > 0 && tokens[row].pages.data() == tokens[row - 1].pages.data() &&
                             slot == tokens[row - 1].mask.slot + 1 && slot % kBlockSlots != 0;
      if (!continues) runs_.push_back({row, row});
      ++runs_.back().end;
    }
    staged_.Reserve(std::ssize(tokens) * store_->geometry().SlotBytes(staged_type()));
  }

  void RotateHeads(int layer, int row, int num_heads, float* heads) const {
    const int rope = spec_.RopeIndexOf(layer), half = spec_.ropes[rope].size();
    for (int head = 0; head < num_heads; ++head) {
      kernels_.rotate(CosSinOf(rope, row), half, heads + head * spec_.head_dim);
    }
  }

  void RotateQueriesOf(int layer, int row, float* queries) const {
    RotateHeads(layer, row, spec_.num_heads, queries);
    const float scale = spec_.query_scaling.After(plan_.tokens()[row].num_seen() - 1);
    if (scale == 1) return;
    for (float& value : std::span(queries, spec_.num_heads * spec_.head_dim)) value *= scale;
  }

  void RotateAndStoreRun(int layer, Rows qkv, Range rows) const {
    const int kv_cols = spec_.num_kv_heads * spec_.head_dim;
    const DType dtype = staged_type();
    const int64_t row_bytes = kv_cols * SizeOf(dtype);
    std::byte* const staged = staged_.data() + 2 * row_bytes * rows.begin;
    for (int row = rows.begin; row < rows.end; ++row) {
      float* const keys = qkv.row(row) + spec_.num_heads * spec_.head_dim;
      RotateQueriesOf(layer, row, qkv.row(row));
      RotateHeads(layer, row, spec_.num_kv_heads, keys);
      for (const int is_value : {0, 1}) {
        const float* source = keys + is_value * kv_cols;
        std::byte* target = staged + (is_value * rows.size() + row - rows.begin) * row_bytes;
        if (dtype == DType::kF16) {
          kernels_.narrow_to_f16(source, kv_cols, target);
        } else if (form() == InputForm::kF32) {
          Convert(source, DType::kF32, target, dtype, kv_cols);
        } else {
          kernels_.narrow_to_bf16(source, kv_cols, target);
        }
      }
    }
    const Token& first = plan_.tokens()[rows.begin];
    store_->Scatter({first.pages, layer, first.mask.slot, rows.size()}, dtype, staged);
  }

  void ReserveWorkspaces() {
    int max_chunks = 0;
    int max_segments = 0;
    for (const Job& job : plan_.jobs()) {
      int num_chunks = 0;
      for (const Segment& segment : plan_.SegmentsOf(job)) {
        num_chunks += segment.num_chunks();
      }
      max_chunks = std::max(max_chunks, num_chunks);
      max_segments = std::max(max_segments, job.segments.size());
    }
    for (Workspace& workspace : workspaces_) {
      workspace.blocks.Reserve(*store_, padded_dim_, max_chunks, max_segments);
      workspace.packed_queries.Reserve(int64_t{kMaxTaskQueries} *
                                       RoundUp(spec_.head_dim, kQueryGroupTerms));
      workspace.paired_chunk.Reserve(int64_t{kChunkSlots} * padded_dim_);
      workspace.sums.Reserve(int64_t{kMaxTaskQueries} * padded_dim_);
    }
  }

  float* CosSinOf(int rope, int row) const {
    return cos_sin_[rope].data() + int64_t{2} * spec_.ropes[rope].size() * row;
  }

  void PlanRope(int index, const PagedBatch& batch) {
    const RopeSpec& rope = spec_.ropes[index];
    const int num_rows = static_cast<int>(plan_.tokens().size()), half = rope.size();
    cos_sin_[index].Reserve(int64_t{2} * half * num_rows);
    pool_.ForEach(num_rows, int64_t{kCyclesPerAngle} * half, [&](int row) {
      float* cos_sin = CosSinOf(index, row);
      for (int i = 0; i < half; ++i) {
        const double angle = rope.Angle(batch.positions[row], i, batch.IsLong(row));
        cos_sin[i] = static_cast<float>(std::cos(angle) * rope.magnitude);
        cos_sin[i + half] = static_cast<float>(std::sin(angle) * rope.magnitude);
      }
    });
  }

  Range SlotsSeenBy(int row, int window) const {
    const int end = plan_.tokens()[row].num_seen();
    return {window > 0 ? std::max(0, end - window) : 0, end};
  }

  // Cuts off the chunks that lie before the window of every query. The result may be empty.
  static Segment Trimmed(Segment segment, const Query* queries) {
    int first_seen = segment.slots.end;
    for (int q = segment.queries.begin; q < segment.queries.end; ++q) {
      first_seen = std::min(first_seen, RoundDown(queries[q].slots.begin, kChunkSlots));
    }
    segment.slots.begin = std::max(segment.slots.begin, first_seen);
    return segment;
  }

  void RunJob(const Job& job, int layer, int window, Rows queries, Rows out,
              Workspace& workspace) const {
    Query list[kMaxTaskQueries];
    for (int q = job.queries.begin; q < job.queries.end; ++q) {
      const int row = plan_.RowOf(q);
      const int head = plan_.HeadOf(job, q), col = head * spec_.head_dim;
      list[q - job.queries.begin] = {queries.row(row) + col, out.row(row) + col,
                                     SlotsSeenBy(row, window), spec_.SinkOf(layer, head)};
    }

    Segment segments[kMaxTaskSegments];
    int num_segments = 0;
    for (const Segment& planned : plan_.SegmentsOf(job)) {
      const Segment segment = Trimmed(planned, list);
      if (!segment.slots.empty()) segments[num_segments++] = segment;
    }

    workspace.blocks.Begin();
    for (const Segment& segment : std::span(segments, num_segments)) {
      const Token& token = plan_.tokens()[plan_.RowOf(job.queries.begin + segment.queries.begin)];
      workspace.blocks.Add(
          {token.pages, token.mask, token.num_slots, token.num_in_place, layer, job.kv_head},
          segment.slots);
    }
    kernels_.attend({
        .queries = std::span(list, job.queries.size()),
        .segments = std::span(segments, num_segments),
        .head_dim = spec_.head_dim,
        .padded_dim = padded_dim_,
        .score_scale = spec_.score_scale,
        .score_cap = spec_.score_cap,
        .dtype = store_->geometry().dtype,
        .form = form(),
        .chunks = workspace.blocks.Finish(),
        .packed_queries = workspace.packed_queries.data(),
        .paired_chunk = workspace.paired_chunk.data(),
        .sums = workspace.sums.data(),
    });
  }

  const AttentionSpec spec_;
  const InputForm bf16_form_;
  const int padded_dim_;
  const KernelTable& kernels_;
  ThreadPool& pool_;
  std::vector<Workspace> workspaces_;  // one for each thread

  AttentionPlan plan_;
  CpuKvStore* store_ = nullptr;
  std::vector<Range> runs_;    // Rows with consecutive slots in one block, stored together.
  Scratch<std::byte> staged_;  // [run][keys, values][row], in staged_type()
  std::vector<Scratch<float>> cos_sin_;  // [rope][row][cosines, sines][frequency]
};

}  // namespace

std::unique_ptr<Attention> CreateCpuAttention(const AttentionSpec& spec, const KernelTable& kernels,
                                              InputForm bf16_form, ThreadPool& pool) {
  return std::make_unique<CpuAttention>(spec, kernels, bf16_form, pool);
}

}  // namespace kvrelay
