// The KV manager against a trivial model, in which a sequence is simply its list of tokens.
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <array>
#include <map>

#include "common/kv/kv_manager.h"
#include "tests/common/kv/ops.h"

namespace kvrelay::test {
namespace {

constexpr int kNumPages = 12;
constexpr int kRandomPageSize = 3;

using Tokens = std::vector<Token>;

int Pick(int low, int high) { return *rc::gen::resize(100, rc::gen::inRange(low, high + 1)); }

class World {
 public:
  explicit World(PoolLayout layout)
      : layout_(layout),
        kv_({.num_pages = kNumPages,
             .page_size = kRandomPageSize,
             .layout = layout,
             .knobs = {.hash_mask = 0x3},
             .commit = [this](PageId page) { return page != refused_; }}),
        memory_(layout.NumIds(kNumPages)) {}

  int num_hits = 0;
  int num_copies = 0;
  int num_refusals = 0;

  void Act() {
    refused_ = Pick(0, 4 * std::ssize(memory_));
    if (Pick(0, 20) == 0) DiscardFreePages();
    const int action = holders_.empty() ? 0 : Pick(0, 6);
    if (action == 0) return Open();
    const auto holder = holders_.begin() + Pick(0, holders_.size() - 1);
    if (action == 1) holders_.push_back({holder->table.Fork(), holder->tokens});
    if (action == 2) Append(*holder, RandomTokens(5));
    if (action == 3) holder->table.Publish(holder->tokens);
    if (action == 4) AppendAndTakeBack(*holder);
    if (action >= 5) holders_.erase(holder);
  }

  void Check() {
    kv_.CheckInvariants();
    std::map<PageId, int> num_holders;
    for (const Holder& holder : holders_) {
      RC_ASSERT(holder.table.num_tokens() == std::ssize(holder.tokens));
      for (size_t i = 0; i < holder.tokens.size(); ++i) {
        RC_ASSERT(Slot(holder, i) == TokensUpTo(holder, i));
      }
      for (const PageId page : holder.table.pages()) ++num_holders[page];
    }
    const auto is_shared = [](const auto& entry) { return entry.second > 1; };
    RC_ASSERT(kv_.counts().num_in_use == std::ssize(num_holders));
    RC_ASSERT(kv_.counts().num_shared == std::ranges::count_if(num_holders, is_shared));
  }

 private:
  struct Holder {
    PageTable table;
    Tokens tokens;
  };

  // Two letters make equal pages, after equal and after different prefixes, common.
  static Tokens RandomTokens(int max_count) {
    Tokens tokens(Pick(0, max_count));
    for (Token& token : tokens) token = Pick(0, 3) == 0;
    return tokens;
  }

  // Like real KV, a slot depends on every token up to its own.
  static Tokens TokensUpTo(const Holder& holder, size_t i) {
    return {holder.tokens.begin(), holder.tokens.begin() + i + 1};
  }
  Tokens& Slot(const Holder& holder, size_t i) {
    return memory_[holder.table.pages()[i / kRandomPageSize]][i % kRandomPageSize];
  }

  void Open() {
    const Tokens prompt = RandomTokens(12);
    PageTable table = kv_.Match(prompt);
    const auto rest = prompt.begin() + table.num_tokens();
    num_hits += rest != prompt.begin();
    holders_.push_back({std::move(table), {prompt.begin(), rest}});
    Append(holders_.back(), {rest, prompt.end()});
    holders_.back().table.Publish(holders_.back().tokens);
  }

  void DiscardFreePages() {
    kv_.ExpireCached(1);
    for (const PageId page : kv_.CollectFreePages()) memory_[page] = {};
  }

  void AppendAndTakeBack(Holder& holder) {
    const size_t size = holder.tokens.size();
    Append(holder, RandomTokens(7));
    holder.tokens.resize(Pick(size, holder.tokens.size()));
    holder.table.Truncate(holder.tokens.size());
  }

  void Append(Holder& holder, const Tokens& tokens) {
    const int num_available = kv_.num_available_pages();
    const int num_needed = holder.table.PagesToReserve(tokens.size());
    const Grant grant = holder.table.Reserve(tokens.size());
    const std::vector<CopyOp> copies = TakeCopies(kv_);
    for (const CopyOp& copy : copies) memory_[copy.to] = memory_[copy.from];
    if (grant == Grant::kNoMemory) RC_ASSERT(refused_ >= 0);
    if (grant == Grant::kNoPages) {
      RC_ASSERT(copies.empty());
      RC_ASSERT(num_needed > num_available ||
                (layout_.has_extents() && !kv_.allocator().FindVacancy()));
    }
    if (grant != Grant::kOk) {
      ++num_refusals;
      return;
    }
    RC_ASSERT(kv_.num_available_pages() == num_available - num_needed);
    const std::span<const PageId> pages = holder.table.pages();
    for (size_t i = 0; layout_.has_extents() && !tokens.empty() && i < pages.size(); ++i) {
      RC_ASSERT(pages[i] == pages[0] - pages[0] % layout_.extent_pages + static_cast<int>(i));
    }
    num_copies += copies.size();
    for (const Token token : tokens) {
      holder.tokens.push_back(token);
      Slot(holder, holder.tokens.size() - 1) = TokensUpTo(holder, holder.tokens.size() - 1);
    }
  }

  const PoolLayout layout_;
  PageId refused_ = -1;  // gets no memory
  KvManager kv_;
  std::vector<std::array<Tokens, kRandomPageSize>> memory_;
  std::vector<Holder> holders_;
};

void ExpectEverySequenceToReadBackItsOwnKv(PoolLayout layout) {
  setenv("RC_PARAMS", "seed=1 max_success=200", /*overwrite=*/0);
  int num_hits = 0, num_copies = 0, num_refusals = 0;
  EXPECT_TRUE(rc::check([&] {
    World world(layout);
    for (int num_actions = Pick(1, 150); num_actions > 0; --num_actions) {
      world.Act();
      world.Check();
    }
    num_hits += world.num_hits;
    num_copies += world.num_copies;
    num_refusals += world.num_refusals;
  }));
  EXPECT_GT(std::min({num_hits, num_copies, num_refusals}), 10) << "the test is too tame";
}

TEST(RandomKvManagerTest, EverySequenceReadsBackItsOwnKv) {
  ExpectEverySequenceToReadBackItsOwnKv({});
}

TEST(RandomKvManagerTest, InTheContiguousLayoutItAlsoHasConsecutivePagesOnceItHasGrown) {
  ExpectEverySequenceToReadBackItsOwnKv({.num_extents = 5, .extent_pages = 16});
}

}  // namespace
}  // namespace kvrelay::test
