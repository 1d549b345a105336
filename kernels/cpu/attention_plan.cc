#include "kernels/cpu/attention_plan.h"

#include <algorithm>
#include <cmath>

namespace kvrelay {
namespace {

using Token = AttentionPlan::Token;

// The more queries a prompt's job has, the fewer times its KV is read. Jobs are made smaller, down
// to this size, only to give every thread several.
constexpr int kMinPromptJobQueries = 24;

// The leading slots that two rows have in common, rounded down to whole chunks.
int NumSharedSlots(const Token& a, const Token& b, int page_size) {
  const auto num_pages =
      static_cast<int>(std::ranges::mismatch(a.pages, b.pages).in1 - a.pages.begin());
  return RoundDown(std::min({num_pages * page_size, a.mask.num_in_place(), b.mask.num_in_place()}),
                   kChunkSlots);
}

}  // namespace

AttentionPlan::AttentionPlan(const AttentionSpec& spec, int cycles_per_score,
                             const ThreadPool& pool)
    : num_kv_heads_(spec.num_kv_heads),
      group_size_(spec.num_heads / spec.num_kv_heads),
      cycles_per_score_(cycles_per_score),
      pool_(pool) {}

void AttentionPlan::Build(const PagedBatch& batch, int page_size) {
  tokens_.clear();
  order_.clear();
  singles_.clear();
  jobs_.clear();
  segments_.clear();
  const int num_sequences = static_cast<int>(batch.kv_last_page_len.size());
  for (int s = 0; s < num_sequences; ++s) {
    const int num_pages = batch.kv_indptr[s + 1] - batch.kv_indptr[s];
    const int num_slots = (num_pages - 1) * page_size + batch.kv_last_page_len[s];
    const Range rows = {batch.qo_indptr[s], batch.qo_indptr[s + 1]};
    const auto pages = batch.kv_indices.subspan(batch.kv_indptr[s], num_pages);
    Range path = {rows.begin, rows.begin};
    while (path.end < rows.end && batch.HiddenFrom(path.end) == 0) ++path.end;
    for (int row = rows.begin; row < rows.end; ++row) {
      const TreeMask mask{num_slots - (rows.end - row), batch.HiddenFrom(row)};
      const bool is_on_path = row < path.end;
      tokens_.push_back({pages, mask, is_on_path ? num_slots : mask.size(),
                         is_on_path ? num_slots : mask.num_in_place()});
      (is_on_path && path.size() > 1 ? order_ : singles_).push_back(row);
    }
    const int end = static_cast<int>(order_.size());
    if (path.size() > 1) AddSequence({end - path.size(), end});
  }

  const Range singles = {static_cast<int>(order_.size()), static_cast<int>(tokens_.size())};
  order_.insert(order_.end(), singles_.begin(), singles_.end());
  cycles_ = CyclesOf({0, singles.end});
  AddSingleRows(singles, page_size);
}

int64_t AttentionPlan::CyclesOf(Range places) const {
  int64_t num_slots = 0;
  for (int place = places.begin; place < places.end; ++place) {
    num_slots += RoundUp(TokenAt(place).num_seen(), kChunkSlots);
  }
  return num_slots * num_kv_heads_ * group_size_ * cycles_per_score_;
}

void AttentionPlan::AddSequence(Range places) {
  const int first_query = places.begin * group_size_;
  const int jobs_per_head = DivideUp(pool_.NumTasksFor(CyclesOf(places)), num_kv_heads_);
  const int job_size = std::clamp(
      RoundUp(DivideUp(places.size() * group_size_, jobs_per_head), kMinPromptJobQueries),
      kMinPromptJobQueries, kMaxTaskQueries);
  for (int kv_head = 0; kv_head < num_kv_heads_; ++kv_head) {
    // The last queries see the most, and go first so that the threads finish together.
    for (int end = places.end * group_size_; end > first_query; end -= job_size) {
      const Range queries = {std::max(first_query, end - job_size), end};
      const int segment = static_cast<int>(segments_.size());
      segments_.push_back({{0, queries.size()}, {0, tokens_[RowOf(end - 1)].num_seen()}});
      jobs_.push_back({kv_head, queries, {segment, segment + 1}});
    }
  }
}

void AttentionPlan::AddSingleRows(Range places, int page_size) {
  // In this order, the more pages two sequences share, the closer they lie.
  std::sort(order_.begin() + places.begin, order_.end(), [this](int a, int b) {
    return std::ranges::lexicographical_compare(tokens_[a].pages, tokens_[b].pages);
  });
  num_shared_.assign(places.end + 1, 0);
  const bool two_rows_fit = 2 * group_size_ <= kMaxTaskQueries;
  for (int place = places.begin + 1; two_rows_fit && place < places.end; ++place) {
    num_shared_[place] = NumSharedSlots(TokenAt(place - 1), TokenAt(place), page_size);
  }
  for (Range family = {places.begin, places.begin + 1}; family.end <= places.end; ++family.end) {
    if (num_shared_[family.end] > 0) continue;
    if (family.size() > 1) {
      AddFamily(family);
    } else {
      AddSequence(family);
    }
    family.begin = family.end;
  }
}

void AttentionPlan::AddFamily(Range places) {
  const EvenSplit parts(places.size(), NumPartsFor(places));
  // The parts of one head are neighbours, so that all but the first find its pages in a cache.
  for (int kv_head = 0; kv_head < num_kv_heads_; ++kv_head) {
    for (int p = 0; p < parts.num_parts(); ++p) {
      const Range part = {places.begin + parts[p].begin, places.begin + parts[p].end};
      const int first_segment = static_cast<int>(segments_.size());
      AddSegments(part, 0, part.begin);
      jobs_.push_back({kv_head,
                       {part.begin * group_size_, part.end * group_size_},
                       {first_segment, static_cast<int>(segments_.size())}});
    }
  }
}

// The fewer parts a family has, the more reads it shares. It is cut into enough parts to occupy its
// share of the threads. It may be cut further to balance them, but not below two rows a part.
int AttentionPlan::NumPartsFor(Range family) const {
  const double share = static_cast<double>(CyclesOf(family)) / static_cast<double>(cycles_);
  const auto parts_for = [&](int num_tasks) {
    return static_cast<int>(std::ceil(share * num_tasks / num_kv_heads_));
  };
  const int num_tasks = pool_.NumTasksFor(cycles_);
  return std::max({DivideUp(family.size(), kMaxTaskQueries / group_size_),
                   std::min(family.size(), parts_for(std::min(num_tasks, pool_.num_threads()))),
                   std::min(family.size() / 2, parts_for(num_tasks))});
}

// Walks the tree of prefixes, from `first_slot` on: what all of `places` share, then each branch.
void AttentionPlan::AddSegments(Range places, int first_slot, int job_place) {
  int end_slot = TokenAt(places.begin).num_seen();
  for (int place = places.begin + 1; place < places.end; ++place) {
    end_slot = std::min(end_slot, num_shared_[place]);
  }
  if (first_slot < end_slot) {
    segments_.push_back(
        {{(places.begin - job_place) * group_size_, (places.end - job_place) * group_size_},
         {first_slot, end_slot}});
  }
  if (places.size() == 1) return;
  for (Range branch = {places.begin, places.begin + 1}; branch.end <= places.end; ++branch.end) {
    if (branch.end < places.end && num_shared_[branch.end] > end_slot) continue;
    AddSegments(branch, end_slot, job_place);
    branch.begin = branch.end;
  }
}

}  // namespace kvrelay
