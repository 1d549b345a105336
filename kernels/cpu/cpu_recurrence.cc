#include "kernels/cpu/cpu_recurrence.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/recurrence_tasks.h"
#include "kernels/cpu/scratch.h"
#include "kernels/host_state_store.h"

namespace kvrelay {
namespace {

// A layer takes two rounds of the threads. The first convolves each head's channels and computes
// the gates, and the second updates the strips of the matrices.
class CpuRecurrence final : public Recurrence {
 public:
  CpuRecurrence(const RecurrentShape& shape, const KernelTable& kernels, ThreadPool& pool)
      : shape_(shape),
        num_key_heads_(shape.num_key_heads()),
        strips_per_head_(DivideUp(shape.value_dim, kStripColumns)),
        kernels_(kernels),
        pool_(pool),
        zeros_(std::max({shape.key_dim, shape.value_dim, kStripColumns})),
        workspaces_(pool.num_threads()) {
    const int num_taps = shape.num_conv_rows + 1;
    for (Workspace& workspace : workspaces_) {
      workspace.taps.Reserve(num_taps * std::ssize(zeros_));
      workspace.window.Reserve(num_taps);
      workspace.strip.Reserve(int64_t{shape.key_dim} * kStripColumns);
    }
  }

  void Reserve(const PassLimits& limits) override {
    ReserveRows(limits.num_rows);
    runs_.reserve(limits.num_rows + StateBatch::kMaxEmptyRuns * limits.num_sequences);
    jobs_.reserve(limits.num_sequences + pool_.NumTasksFor(INT64_MAX));
  }

  void Plan(const StateBatch& batch, KvStore& states) override {
    const auto& store = static_cast<const HostStateStore&>(states);
    runs_.clear();
    num_rows_ = 0;
    for (const StateRun& run : batch.runs) {
      runs_.push_back({{run.first_row, run.first_row + run.num_rows},
                       run.from == kNoState ? nullptr : store.State(run.from, 0),
                       store.State(run.to, 0)});
      num_rows_ += run.num_rows;
    }
    ReserveRows(num_rows_);
    PlanJobs(batch.run_indptr);
  }

  void Run(int layer, const RecurrentWeights& weights, Rows channels, Rows gates,
           Rows out) override {
    const int64_t layer_offset = layer * shape_.num_floats();
    RunJobs([&](const Job& job, const Workspace& workspace) {
      if (job.part == 0) ComputeGates(job.runs, weights, gates);
      const Range heads = job.ShareOf(2 * num_key_heads_ + shape_.num_heads);
      for (int head = heads.begin; head < heads.end; ++head) {
        Convolve(job.runs, layer_offset, head, weights.conv, channels, workspace);
      }
    });
    RunJobs([&](const Job& job, const Workspace& workspace) {
      const Range strips = job.ShareOf(num_strips());
      for (int strip = strips.begin; strip < strips.end; ++strip) {
        UpdateStrip(job.runs, layer_offset, {strip, strips.end}, out, workspace);
      }
    });
  }

 private:
  // One of the equal parts of a sequence's work.
  struct Job {
    std::span<const HostRun> runs;
    int part;
    int num_parts;

    Range ShareOf(int count) const { return EvenSplit(count, num_parts)[part]; }
  };

  struct Workspace {
    Scratch<float> taps;
    Scratch<const float*> window;
    Scratch<float> strip;
  };

  // In the time of one token. Reading a state from memory and writing it back takes about two.
  static int64_t CostOf(std::span<const HostRun> runs) {
    int64_t cost = 0;
    for (const HostRun& run : runs) cost += run.rows.size() + 2;
    return cost;
  }

  int num_strips() const { return shape_.num_heads * strips_per_head_; }

  void ReserveRows(int64_t num_rows) {
    convolved_.Reserve(num_rows * shape_.num_channels);
    gates_.Reserve(num_rows * 2 * shape_.num_heads);
  }

  // Cuts each sequence in proportion to its cost, so that a prompt among decode steps is shared.
  void PlanJobs(std::span<const int32_t> run_indptr) {
    const int64_t total_cost = CostOf(runs_);
    const int64_t cycles_per_token = 2 * shape_.matrix_floats() / kernels_.num_lanes;
    num_wanted_jobs_ = pool_.NumTasksFor(total_cost * cycles_per_token);
    jobs_.clear();
    for (size_t s = 0; s + 1 < run_indptr.size(); ++s) {
      const auto runs = std::span(runs_).subspan(run_indptr[s], run_indptr[s + 1] - run_indptr[s]);
      if (runs.empty()) continue;
      const int num_parts = static_cast<int>(
          std::clamp<int64_t>(CostOf(runs) * num_wanted_jobs_ / total_cost, 1, num_strips()));
      for (int part = 0; part < num_parts; ++part) jobs_.push_back({runs, part, num_parts});
    }
  }

  template <class Body>
  void RunJobs(const Body& body) {
    const auto run = [&](int job, int thread) { body(jobs_[job], workspaces_[thread]); };
    const int num_jobs = static_cast<int>(jobs_.size());
    if (num_wanted_jobs_ > 1) return pool_.Run(num_jobs, run);
    for (int job = 0; job < num_jobs; ++job) run(job, 0);
  }

  // Here the heads of the queries, the keys and the values are numbered together, in that order.
  int FirstChannelOf(int head) const {
    const int num_value_heads = std::max(0, head - 2 * num_key_heads_);
    return (head - num_value_heads) * shape_.key_dim + num_value_heads * shape_.value_dim;
  }
  float* ConvolvedOf(int head) const {
    return convolved_.data() + int64_t{FirstChannelOf(head)} * num_rows_;
  }

  Rows computed_gates() const {
    return {gates_.data(), num_rows_, 2 * shape_.num_heads, int64_t{2} * shape_.num_heads};
  }

  void ComputeGates(std::span<const HostRun> runs, const RecurrentWeights& weights,
                    Rows gates) const {
    for (const HostRun& run : runs) {
      for (int row = run.rows.begin; row < run.rows.end; ++row) {
        kernels_.compute_gates(weights, gates.row(row), computed_gates().row(row));
      }
    }
  }

  void Convolve(std::span<const HostRun> runs, int64_t layer_offset, int head, Rows weights,
                Rows channels, const Workspace& workspace) const {
    const int first = FirstChannelOf(head), size = FirstChannelOf(head + 1) - first;
    float length = head < 2 * num_key_heads_ ? 1 : 0;
    if (head < num_key_heads_) length /= std::sqrt(static_cast<float>(shape_.key_dim));
    kernels_.convolve({.runs = runs,
                       .state_offset = layer_offset + first,
                       .state_stride = shape_.num_channels,
                       .weights = weights.Slice(first, size),
                       .inputs = channels.Columns(first, size),
                       .length = length,
                       .out = ConvolvedOf(head),
                       .zeros = zeros_.data(),
                       .taps = workspace.taps.data(),
                       .window = workspace.window.data()});
  }

  // Updates the first of `strips`, which are those that this thread has still to do.
  void UpdateStrip(std::span<const HostRun> runs, int64_t layer_offset, Range strips, Rows out,
                   const Workspace& workspace) const {
    const int head = strips.begin / strips_per_head_;
    const int column = strips.begin % strips_per_head_ * kStripColumns;
    const int key_head = head / (shape_.num_heads / num_key_heads_);
    const int64_t head_floats = int64_t{shape_.key_dim} * shape_.value_dim;
    // A head's strips prefetch the next matrix from its start to its end, as memory likes best.
    const bool has_next_head = strips.size() > strips_per_head_;
    kernels_.update_strip(
        {.runs = runs,
         .state_offset = layer_offset + shape_.conv_floats() + head * head_floats + column,
         .key_dim = shape_.key_dim,
         .value_dim = shape_.value_dim,
         .queries = ConvolvedOf(key_head),
         .keys = ConvolvedOf(num_key_heads_ + key_head),
         .values = ConvolvedOf(2 * num_key_heads_ + head) + column,
         .strengths = computed_gates().Columns(head, 1),
         .decays = computed_gates().Columns(shape_.num_heads + head, 1),
         .out = out.Columns(head * shape_.value_dim + column,
                            std::min(kStripColumns, shape_.value_dim - column)),
         .prefetch_offset =
             (has_next_head ? head_floats : 0) + int64_t{column} * (shape_.key_dim - 1),
         .zeros = zeros_.data(),
         .strip = workspace.strip.data()});
  }

  const RecurrentShape shape_;
  const int num_key_heads_;
  const int strips_per_head_;
  const KernelTable& kernels_;
  ThreadPool& pool_;
  const std::vector<float> zeros_;
  std::vector<Workspace> workspaces_;  // One for each thread.

  // The latest plan.
  int num_rows_ = 0;
  std::vector<HostRun> runs_;
  std::vector<Job> jobs_;
  int num_wanted_jobs_ = 1;  // 1 if the work is too little to share.

  Scratch<float> convolved_;  // [head][row][key_dim or value_dim]
  Scratch<float> gates_;      // [row][strengths, decays][head]
};

}  // namespace

std::unique_ptr<Recurrence> CreateCpuRecurrence(const RecurrentShape& shape,
                                                const KernelTable& kernels, ThreadPool& pool) {
  return std::make_unique<CpuRecurrence>(shape, kernels, pool);
}

}  // namespace kvrelay
