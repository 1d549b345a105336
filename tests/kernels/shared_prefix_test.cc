// Attention over sequences whose page tables begin alike.

#include <algorithm>

#include "kernels/cpu/attention_plan.h"
#include "tests/kernels/backend_fixture.h"

namespace kvrelay {
namespace {

struct Branch {
  std::vector<PageId> pages;
  int num_slots = 0;
  int num_rows = 1;
};

// Hands out page ids.
struct Forest {
  // A sequence that begins with the first `num_shared_pages` of `parent`.
  Branch Grow(const Branch& parent, int num_shared_pages, int num_slots) {
    Branch branch = {{parent.pages.begin(), parent.pages.begin() + num_shared_pages}, num_slots};
    while (std::ssize(branch.pages) * page_size < num_slots) branch.pages.push_back(num_pages++);
    return branch;
  }

  int page_size;
  int num_pages = 0;
};

class Batch {
 public:
  Batch(std::span<const Branch> branches, int page_size) {
    for (const Branch& branch : branches) {
      qo_indptr_.push_back(qo_indptr_.back() + branch.num_rows);
      kv_indices_.insert(kv_indices_.end(), branch.pages.begin(), branch.pages.end());
      kv_indptr_.push_back(static_cast<int>(kv_indices_.size()));
      last_page_len_.push_back((branch.num_slots - 1) % page_size + 1);
    }
    positions_.resize(num_rows());
  }

  int num_rows() const { return qo_indptr_.back(); }
  PagedBatch view() const {
    return {positions_, qo_indptr_, kv_indptr_, kv_indices_, last_page_len_};
  }

 private:
  std::vector<int32_t> positions_, qo_indptr_ = {0}, kv_indptr_ = {0}, kv_indices_, last_page_len_;
};

class SharedPrefixTest : public BackendTest {
 protected:
  // Forks of forks, strangers and a few prompts, in no order. Some end within a page they share.
  std::vector<Branch> RandomTrees(Forest& forest) {
    std::vector<Branch> branches = {forest.Grow({}, 0, 150)};
    while (branches.size() < 14) {
      const Branch parent = branches[Below(static_cast<int>(branches.size()))];
      const int num_whole = parent.num_slots / forest.page_size;
      const int num_shared = Below(3) == 0 ? Below(num_whole + 1) : num_whole;
      const int num_own =
          num_shared > 0 && Below(5) == 0 ? -Below(forest.page_size) : 1 + Below(70);
      Branch branch = forest.Grow(parent, num_shared, num_shared * forest.page_size + num_own);
      if (Below(7) == 0) branch.num_rows = std::min(3, branch.num_slots);
      branches.push_back(branch);
    }
    std::shuffle(branches.begin(), branches.end(), random_);
    return branches;
  }

  // Noise in the slots of `branches`, and NaN in all others.
  void Fill(KvStore& store, std::span<const Branch> branches) {
    const KvGeometry& geometry = store.geometry();
    const int slot_floats = 2 * geometry.num_heads * geometry.head_dim;
    const std::vector<float> nans(geometry.page_size * slot_floats, kNan);
    for (PageId page = 0; page < store.num_pages(); ++page) {
      store.Scatter({{&page, 1}, 0, 0, geometry.page_size}, DType::kF32, nans.data());
    }
    for (const Branch& branch : branches) {
      store.Scatter({branch.pages, 0, 0, branch.num_slots}, DType::kF32,
                    Noise(branch.num_slots * slot_floats).data());
    }
  }
};

TEST_P(SharedPrefixTest, EachSequenceGetsTheBitsThatItGetsAlone) {
  const std::unique_ptr<Backend> threaded = CreateBackend(3);
  const AttentionSpec specs[] = {
      {6, 2, 32, 0.7F}, {1, 1, 16, 0.7F}, {7, 1, 10, 0.7F}, {2, 1, 64, 0.7F}, {25, 1, 8, 0.7F}};
  const int page_sizes[] = {16, 5, 32, 16, 24, 1, 48};
  for (int turn = 0; turn < 25; ++turn) {
    const AttentionSpec& spec = specs[turn % std::size(specs)];
    Forest forest = {page_sizes[turn % std::size(page_sizes)]};
    const std::vector<Branch> branches = RandomTrees(forest);
    Backend& backend = turn % 3 == 0 ? *threaded : *backend_;
    const auto store = backend.CreateKvStore(
        {1, spec.num_kv_heads, spec.head_dim, forest.page_size, kKvDTypes[turn / std::size(specs)]},
        forest.num_pages);
    Fill(*store, branches);

    const auto attention = backend.CreateAttention(spec);
    const Batch batch(branches, forest.page_size);
    const int num_cols = spec.num_heads * spec.head_dim;
    Grid queries(batch.num_rows(), num_cols, Noise(batch.num_rows() * num_cols));
    for (const int window : {0, 1 + Below(40), 60 + Below(100)}) {
      Grid together(batch.num_rows(), num_cols);
      attention->Plan(batch.view(), *store);
      attention->Attend(0, window, queries.rows(), together.rows());

      Grid alone(batch.num_rows(), num_cols);
      int row = 0;
      for (const Branch& branch : branches) {
        const Batch single({&branch, 1}, forest.page_size);
        attention->Plan(single.view(), *store);
        attention->Attend(0, window, queries.rows(row, branch.num_rows),
                          alone.rows(row, branch.num_rows));
        row += branch.num_rows;
      }
      // With heads of 64, a GPU's tensor cores round the weights of each segment.
      EXPECT_TRUE(Same(together.Values(), alone.Values(), spec.head_dim == 64 ? 0.005 : 1e-5))
          << turn << ", window " << window;
    }
  }
}

KVRELAY_FOR_EACH_BACKEND(SharedPrefixTest);

struct Cost {
  int num_jobs = 0;
  int num_slots_read = 0;
};

// For one KV head with three query heads, in pages of 16.
Cost CostOf(std::span<const Branch> branches, int num_threads) {
  const ThreadPool pool(num_threads);
  AttentionPlan plan({3, 1, 64, 1}, /*cycles_per_score=*/8, pool);
  const Batch batch(branches, 16);
  plan.Build(batch.view(), 16);
  Cost cost;
  for (const AttentionPlan::Job& job : plan.jobs()) {
    ++cost.num_jobs;
    for (const Segment& segment : plan.SegmentsOf(job)) cost.num_slots_read += segment.slots.size();
  }
  return cost;
}

TEST(AttentionPlanTest, ReadsEachSegmentOfATreeOnceWhereverItsSequencesLie) {
  Forest forest = {16};
  const Branch system = forest.Grow({}, 0, 64);
  const Branch prompts[] = {forest.Grow(system, 4, 320), forest.Grow(system, 4, 640)};
  std::vector<Branch> branches;
  for (int i = 0; i < 3; ++i) {
    branches.push_back(forest.Grow(prompts[0], 20, 325));
    branches.push_back(forest.Grow({}, 0, 100));
    branches.push_back(forest.Grow(prompts[1], 40, 647));
  }
  EXPECT_EQ(CostOf(branches, 1).num_slots_read, 320 + (640 - 64) + 3 * (5 + 100 + 7));
}

TEST(AttentionPlanTest, CutsAFamilySoThatEveryThreadHasWork) {
  Forest forest = {16};
  const Branch prompt = forest.Grow({}, 0, 2048);
  std::vector<Branch> forks(8);
  for (Branch& fork : forks) fork = forest.Grow(prompt, 128, 2049);
  EXPECT_EQ(CostOf(forks, 1).num_jobs, 1);
  EXPECT_EQ(CostOf(forks, 2).num_jobs, 4);
  EXPECT_EQ(CostOf(forks, 8).num_jobs, 8);
}

}  // namespace
}  // namespace kvrelay
