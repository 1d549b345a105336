#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/thread_pool.h"

namespace kvrelay {

// Cuts the attention of a batch into jobs. A family is a set of single-row sequences whose page
// tables begin with the same pages. A family's rows go into the same jobs, so that the shared pages
// are read once for several of them. The rows of a draft tree that are off its first path are
// treated in the same way. It keeps its memory from one batch to the next.
class AttentionPlan {
 public:
  // One row of the batch.
  struct Token {
    std::span<const PageId> pages;
    TreeMask mask;
    // Both count the slots that the mask leaves visible. `num_slots` of them may be read, and the
    // first `num_in_place` can be read without going through TreeMask::SlotAt().
    int num_slots;
    int num_in_place;

    int num_seen() const { return mask.size(); }
  };

  // The plan numbers queries in an order of its own: see RowOf() and HeadOf().
  struct Job {
    int kv_head;
    Range queries;
    Range segments;  // see SegmentsOf()
  };

  // Scoring and weighing one slot for one query takes about `cycles_per_score`.
  AttentionPlan(const AttentionSpec& spec, int cycles_per_score, const ThreadPool& pool);

  // The page tables of `batch` must stay valid while the plan is in use.
  void Build(const PagedBatch& batch, int page_size);

  std::span<const Token> tokens() const { return tokens_; }
  std::span<const Job> jobs() const { return jobs_; }
  int64_t cycles() const { return cycles_; }  // An estimate for one layer.

  int RowOf(int query) const { return order_[query / group_size_]; }
  int HeadOf(const Job& job, int query) const {
    return job.kv_head * group_size_ + query % group_size_;
  }
  // As AttentionTask::segments, before any window is applied.
  std::span<const Segment> SegmentsOf(const Job& job) const {
    return std::span(segments_).subspan(job.segments.begin, job.segments.size());
  }

 private:
  // A "place" is an index into order_.
  const Token& TokenAt(int place) const { return tokens_[order_[place]]; }
  int64_t CyclesOf(Range places) const;

  void AddSequence(Range places);
  void AddSingleRows(Range places, int page_size);
  void AddFamily(Range places);
  int NumPartsFor(Range family) const;
  void AddSegments(Range places, int first_slot, int job_place);

  const int num_kv_heads_;
  const int group_size_;
  const int cycles_per_score_;
  const ThreadPool& pool_;

  std::vector<Token> tokens_;
  std::vector<int> order_;  // Rows of longer runs, then single rows sorted by page table.
  std::vector<int> singles_;
  std::vector<int> num_shared_;  // For each place, the leading slots shared with the one before.
  std::vector<Job> jobs_;
  std::vector<Segment> segments_;
  int64_t cycles_ = 0;
};

}  // namespace kvrelay
