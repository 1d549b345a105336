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
constexpr int kCyclesPerStoredElement = 4;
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
    ReserveWorkspaces();
    for (int rope = 0; rope < std::ssize(spec_.ropes); ++rope) PlanRope(rope, batch);
  }

  void RotateAndStore(int layer, Rows qkv) override {
    const int rope = spec_.RopeIndexOf(layer), half = spec_.ropes[rope].size();
    const int64_t cycles = int64_t{kCyclesPerStoredElement} * qkv.num_cols;
    pool_.ForEach(qkv.num_rows, cycles, [&](int row) {
      const float* cos_sin = CosSinOf(rope, row);
      for (int head = 0; head < spec_.num_heads + spec_.num_kv_heads; ++head) {
        kernels_.rotate(cos_sin, half, qkv.row(row) + head * spec_.head_dim);
      }
      float* const kv = qkv.row(row) + spec_.num_heads * spec_.head_dim;
      if (form() != InputForm::kF32)
        kernels_.flush_tiny(kv, 2 * spec_.num_kv_heads * spec_.head_dim);
      const Token& token = plan_.tokens()[row];
      store_->Scatter({token.pages, layer, token.mask.slot, 1}, DType::kF32, kv);
    });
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
    Scratch<float> scores;
    Scratch<float> sums;
  };

  InputForm form() const {
    return store_->geometry().dtype == DType::kBF16 ? bf16_form_ : InputForm::kF32;
  }

  void ReserveWorkspaces() {
    int max_chunks = 0;
    int max_segments = 0;
    int64_t max_scores = 0;
    for (const Job& job : plan_.jobs()) {
      int num_chunks = 0;
      int64_t num_scores = 0;
      for (const Segment& segment : plan_.SegmentsOf(job)) {
        num_chunks += segment.num_chunks();
        num_scores += int64_t{segment.num_chunks()} * segment.queries.size() * kChunkSlots;
      }
      max_chunks = std::max(max_chunks, num_chunks);
      max_segments = std::max(max_segments, job.segments.size());
      max_scores = std::max(max_scores, num_scores);
    }
    for (Workspace& workspace : workspaces_) {
      workspace.blocks.Reserve(*store_, padded_dim_, max_chunks, max_segments);
      workspace.packed_queries.Reserve(int64_t{kMaxTaskQueries} *
                                       RoundUp(spec_.head_dim, kQueryGroupTerms));
      workspace.paired_chunk.Reserve(int64_t{kChunkSlots} / 2 * padded_dim_);
      workspace.scores.Reserve(max_scores);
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

  // Cuts off the blocks that lie before the window of every query. The result may be empty.
  static Segment Trimmed(Segment segment, const Query* queries) {
    int first_seen = segment.slots.end;
    for (int q = segment.queries.begin; q < segment.queries.end; ++q) {
      first_seen = std::min(first_seen, RoundDown(queries[q].slots.begin, kBlockSlots));
    }
    segment.slots.begin = std::max(segment.slots.begin, first_seen);
    return segment;
  }

  void RunJob(const Job& job, int layer, int window, Rows queries, Rows out,
              Workspace& workspace) const {
    Query list[kMaxTaskQueries];
    for (int q = job.queries.begin; q < job.queries.end; ++q) {
      const int row = plan_.RowOf(q);
      const int col = plan_.HeadOf(job, q) * spec_.head_dim;
      list[q - job.queries.begin] = {queries.row(row) + col, out.row(row) + col,
                                     SlotsSeenBy(row, window)};
    }

    Segment segments[kMaxTaskSegments];
    int num_segments = 0;
    int num_chunks = 0;
    for (const Segment& planned : plan_.SegmentsOf(job)) {
      const Segment segment = Trimmed(planned, list);
      if (segment.slots.empty()) continue;
      segments[num_segments++] = segment;
      num_chunks += segment.num_chunks();
    }

    workspace.blocks.Begin(num_chunks);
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
        .blocks = workspace.blocks.Finish(),
        .packed_queries = workspace.packed_queries.data(),
        .paired_chunk = workspace.paired_chunk.data(),
        .scores = workspace.scores.data(),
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
  std::vector<Scratch<float>> cos_sin_;  // [rope][row][cosines, sines][frequency]
};

}  // namespace

std::unique_ptr<Attention> CreateCpuAttention(const AttentionSpec& spec, const KernelTable& kernels,
                                              InputForm bf16_form, ThreadPool& pool) {
  return std::make_unique<CpuAttention>(spec, kernels, bf16_form, pool);
}

}  // namespace kvrelay
