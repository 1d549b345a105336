#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/thread_pool.h"

namespace kvrelay {

// Cuts the attention of a batch into jobs. Sequences of one row whose page tables begin alike, a
// family, go into the same jobs, so that the pages they share are read once for several of them.
// So do the rows of a tree that are off its first path.
// It keeps its memory from one batch to the next.
class AttentionPlan {
 public:
  // One row of the batch.
  struct Token {
    std::span<const PageId> pages;
    TreeMask lineage;
    // Both count as the lineage does. The first are those that may be read, and the second those of
    // them that lie where they count.
    int num_slots;
    int num_in_place;

    int num_seen() const { return lineage.size(); }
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
  int64_t cycles() const { return cycles_; }  // of one layer, roughly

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
  std::vector<int> order_;  // rows: those of longer runs, then single ones by page table
  std::vector<int> singles_;
  std::vector<int> num_shared_;  // [place] leading slots in common with the place before
  std::vector<Job> jobs_;
  std::vector<Segment> segments_;
  int64_t cycles_ = 0;
};

}  // namespace kvrelay
