#include "kernels/cpu/cpu_attention.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "kernels/cpu/block_table.h"
#include "kernels/cpu/cpu_kv_store.h"
#include "kernels/cpu/scratch.h"

namespace kvrelay {
namespace {

constexpr int kCyclesPerTurn = 100;  // a sine and a cosine
constexpr int kCyclesPerStoredElement = 4;

class CpuAttention final : public Attention {
 public:
  CpuAttention(AttentionSpec spec, const KernelTable& kernels, ThreadPool& pool)
      : spec_(std::move(spec)),
        group_size_(spec_.num_heads / spec_.num_kv_heads),
        padded_dim_(RoundUp(spec_.head_dim, kernels.num_lanes)),
        num_frequencies_(static_cast<int>(spec_.rope_frequencies.size())),
        kernels_(kernels),
        pool_(pool),
        workspaces_(pool.num_threads()) {}

  void Plan(const PagedBatch& batch, KvStore& store) override {
    store_ = &static_cast<CpuKvStore&>(store);
    tokens_.clear();
    jobs_.clear();
    for (int s = 0; s < std::ssize(batch.kv_last_page_len); ++s) {
      const int num_pages = batch.kv_indptr[s + 1] - batch.kv_indptr[s];
      const int num_slots =
          (num_pages - 1) * store.geometry().page_size + batch.kv_last_page_len[s];
      PlanSequence(batch.kv_indices.subspan(batch.kv_indptr[s], num_pages), num_slots,
                   {batch.qo_indptr[s], batch.qo_indptr[s + 1]});
    }
    ReserveWorkspaces();
    PlanRope(batch.positions);
  }

  void RotateAndStore(int layer, Rows qkv) override {
    const int64_t cycles = int64_t{kCyclesPerStoredElement} * qkv.num_cols;
    pool_.ForEach(qkv.num_rows, cycles, [&](int row) {
      for (int head = 0; head < spec_.num_heads + spec_.num_kv_heads; ++head) {
        kernels_.rotate(TurnsOf(row), num_frequencies_, qkv.row(row) + head * spec_.head_dim);
      }
      store_->Scatter({tokens_[row].pages, layer, tokens_[row].slot, 1}, DType::kF32,
                      qkv.row(row) + spec_.num_heads * spec_.head_dim);
    });
  }

  void Attend(int layer, int window, Rows queries, Rows out) override {
    const auto run = [&](int job, int thread) {
      RunJob(jobs_[job], layer, window, queries, out, workspaces_[thread]);
    };
    const int num_jobs = static_cast<int>(jobs_.size());
    if (pool_.NumTasksFor(cycles_) > 1) return pool_.Run(num_jobs, run);
    for (int job = 0; job < num_jobs; ++job) run(job, 0);
  }

 private:
  struct Token {
    std::span<const PageId> pages;
    int slot;
  };

  // Query q is head q % group_size_ of the KV head's group, in row q / group_size_ of the batch.
  struct Job {
    int kv_head;
    int num_slots;  // of the sequence
    Range queries;
  };

  struct Workspace {
    BlockTable blocks;
    Scratch<float> packed_queries;
    Scratch<float> scores;
    Scratch<float> sums;
  };

  void PlanSequence(std::span<const PageId> pages, int num_slots, Range rows) {
    for (int row = rows.begin; row < rows.end; ++row) {
      tokens_.push_back({pages, num_slots - (rows.end - row)});
    }
    const int first_query = rows.begin * group_size_;
    for (int kv_head = 0; kv_head < spec_.num_kv_heads; ++kv_head) {
      // The last queries see the most, and go first so that the threads finish together.
      for (int end = rows.end * group_size_; end > first_query; end -= kMaxTaskQueries) {
        jobs_.push_back({kv_head, num_slots, {std::max(first_query, end - kMaxTaskQueries), end}});
      }
    }
  }

  void ReserveWorkspaces() {
    int max_slots = 0;
    int64_t max_scores = 0;
    cycles_ = 0;
    for (const Job& job : jobs_) {
      const int64_t num_scores = int64_t{job.queries.size()} * RoundUp(job.num_slots, kChunkSlots);
      max_slots = std::max(max_slots, job.num_slots);
      max_scores = std::max(max_scores, num_scores);
      cycles_ += num_scores * padded_dim_ / kernels_.num_lanes;
    }
    for (Workspace& workspace : workspaces_) {
      workspace.blocks.Reserve(*store_, padded_dim_, max_slots);
      workspace.packed_queries.Reserve(int64_t{kMaxTaskQueries} * spec_.head_dim);
      workspace.scores.Reserve(max_scores);
      workspace.sums.Reserve(int64_t{kMaxTaskQueries} * padded_dim_);
    }
  }

  float* TurnsOf(int row) const { return turns_.data() + int64_t{2} * num_frequencies_ * row; }

  void PlanRope(std::span<const int32_t> positions) {
    const int num_rows = static_cast<int>(tokens_.size());
    turns_.Reserve(int64_t{2} * num_frequencies_ * num_rows);
    pool_.ForEach(num_rows, int64_t{kCyclesPerTurn} * num_frequencies_, [&](int row) {
      float* turns = TurnsOf(row);
      for (int i = 0; i < num_frequencies_; ++i) {
        const double angle = static_cast<float>(positions[row]) * spec_.rope_frequencies[i];
        turns[i] = static_cast<float>(std::cos(angle) * spec_.rope_magnitude);
        turns[i + num_frequencies_] = static_cast<float>(std::sin(angle) * spec_.rope_magnitude);
      }
    });
  }

  Range SlotsSeenBy(int row, int window) const {
    const int end = tokens_[row].slot + 1;
    return {window > 0 ? std::max(0, end - window) : 0, end};
  }

  void RunJob(const Job& job, int layer, int window, Rows queries, Rows out,
              Workspace& workspace) const {
    const int first_row = job.queries.begin / group_size_;
    const int last_row = (job.queries.end - 1) / group_size_;
    const Range slots = {RoundDown(SlotsSeenBy(first_row, window).begin, kBlockSlots),
                         SlotsSeenBy(last_row, window).end};

    Query list[kMaxTaskQueries];
    for (int q = job.queries.begin; q < job.queries.end; ++q) {
      const int row = q / group_size_;
      const int col = (job.kv_head * group_size_ + q % group_size_) * spec_.head_dim;
      const Range seen = SlotsSeenBy(row, window);
      list[q - job.queries.begin] = {queries.row(row) + col,
                                     out.row(row) + col,
                                     {seen.begin - slots.begin, seen.end - slots.begin}};
    }
    const KvHead head = {tokens_[first_row].pages, job.num_slots, layer, job.kv_head};
    kernels_.attend({
        .queries = std::span(list, job.queries.size()),
        .head_dim = spec_.head_dim,
        .padded_dim = padded_dim_,
        .score_scale = spec_.score_scale,
        .dtype = store_->geometry().dtype,
        .num_chunks = DivideUp(slots.size(), kChunkSlots),
        .blocks = workspace.blocks.List(head, slots),
        .packed_queries = workspace.packed_queries.data(),
        .scores = workspace.scores.data(),
        .sums = workspace.sums.data(),
    });
  }

  const AttentionSpec spec_;
  const int group_size_;
  const int padded_dim_;
  const int num_frequencies_;
  const KernelTable& kernels_;
  ThreadPool& pool_;
  std::vector<Workspace> workspaces_;  // one for each thread

  // The plan.
  CpuKvStore* store_ = nullptr;
  std::vector<Token> tokens_;  // one for each row
  std::vector<Job> jobs_;
  int64_t cycles_ = 0;    // a rough cost of one Attend()
  Scratch<float> turns_;  // [row][cosines, sines][num_frequencies_]
};

}  // namespace

std::unique_ptr<Attention> CreateCpuAttention(const AttentionSpec& spec, const KernelTable& kernels,
                                              ThreadPool& pool) {
  return std::make_unique<CpuAttention>(spec, kernels, pool);
}

}  // namespace kvrelay
