// What the manager decides, seen in its tables and its ops. No test here has a store.
#include "common/kv/kv_manager.h"

#include <gmock/gmock.h>

#include <optional>

#include "tests/common/kv/ops.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAreArray;

class KvManagerTest : public ::testing::Test {
 protected:
  PageTable Table(int num_tokens) {
    PageTable table = kv_.NewTable();
    EXPECT_EQ(table.Reserve(num_tokens), Grant::kOk);
    return table;
  }

  void TearDown() override { kv_.CheckInvariants(); }

  KvManager kv_{{.num_pages = 6, .page_size = 4}};
  const std::vector<Token> tokens_ = SomeTokens(16);
  const Provenance imported_ = Provenance::OfImport({}, /*is_edited=*/false, false);
};

TEST_F(KvManagerTest, OnlyDerivedKvThatThisWorkerComputedIsShared) {
  const auto num_shared = [&](const Provenance& provenance) {
    kv_.EvictCached(kv_.num_pages());
    Table(16).Publish(tokens_, kNoTenant, provenance);
    return kv_.Match(tokens_).num_tokens();
  };
  EXPECT_EQ(num_shared({}), 16);
  EXPECT_EQ(num_shared({.is_foreign = true}), 0);
  EXPECT_EQ(num_shared(imported_), 0);

  Provenance embedded;
  embedded.NoteEmbeddingAt(9);
  EXPECT_EQ(num_shared(embedded), 8);

  Provenance claimed;
  claimed.positions.Set(5, 100);
  claimed.LimitTo(tokens_);
  EXPECT_EQ(num_shared(claimed), 4);
}

TEST_F(KvManagerTest, APrefixIsFoundOnlyInItsScope) {
  Table(16).Publish(tokens_, /*tenant=*/7, {.has_long_factors = true});
  EXPECT_EQ(kv_.Match(tokens_, {7, true}).num_tokens(), 16);
  EXPECT_EQ(kv_.Match(tokens_, {7, false}).num_tokens(), 0);
  EXPECT_EQ(kv_.Match(tokens_, {8, true}).num_tokens(), 0);
}

TEST_F(KvManagerTest, TheLeastRecentlyUsedSessionIsEvictedFirstAndDroppedIfTokensCanRebuildIt) {
  const KvHandle first = kv_.Keep(Table(8), {}), second = kv_.Keep(Table(8), {});
  Provenance provenance;
  kv_.Reuse(tokens_, kNoTenant, provenance, first.get(), 8);

  ASSERT_TRUE(kv_.EvictSession());
  EXPECT_TRUE(first->Locate().is_in_pool);
  EXPECT_FALSE(second->Locate().is_in_pool);
  EXPECT_FALSE(kv_.has_ops());
  EXPECT_EQ(kv_.Reuse(tokens_, kNoTenant, provenance, second.get(), 8).swapped, SlotRange());
}

TEST_F(KvManagerTest, DemotedKvIsEvictedFirstHoweverRecentlyItWasUsed) {
  const KvHandle old = kv_.Keep(Table(8), {}), demoted = kv_.Keep(Table(8), {});
  kv_.Demote(*demoted);
  Provenance provenance;
  kv_.Reuse(tokens_, kNoTenant, provenance, demoted.get(), 8);

  ASSERT_TRUE(kv_.EvictSession());
  EXPECT_TRUE(old->Locate().is_in_pool);
  EXPECT_FALSE(demoted->Locate().is_in_pool);
}

TEST_F(KvManagerTest, KvThatTokensCannotRebuildIsSwappedOutBeforeItsPagesAreWritten) {
  const KvHandle session = kv_.Keep(Table(18), imported_);
  const std::vector<PageId> pages = session->Locate().pages;
  const PageTable parent = Table(1);
  PageTable fork = parent.Fork();
  ASSERT_EQ(fork.Reserve(1), Grant::kNoPages);
  ASSERT_TRUE(kv_.EvictSession());
  ASSERT_EQ(fork.Reserve(1), Grant::kOk);

  const std::vector<KvOp> ops = TakeOps(kv_);
  ASSERT_EQ(ops.size(), 2);
  EXPECT_EQ(std::get<SwapOutOp>(ops[0]).pages, pages);
  EXPECT_EQ(std::get<SwapOutOp>(ops[0]).num_slots, 18);
  EXPECT_THAT(pages, ::testing::Contains(std::get<CopyOp>(ops[1]).to));
}

TEST_F(KvManagerTest, OnlyTheSlotsThatThePrefixCacheLacksAreSwappedIn) {
  Provenance provenance{.num_derived = 6};
  std::optional<PageTable> table = Table(10);
  table->Publish(tokens_, kNoTenant, provenance);
  const KvHandle base = kv_.SwapOut(*table, 10);
  table.reset();

  ReusedKv reused = kv_.Reuse(tokens_, kNoTenant, provenance, base.get(), 10);
  EXPECT_EQ(reused.swapped, (SlotRange{4, 10}));
  EXPECT_TRUE(provenance.is_foreign);
  ASSERT_EQ(reused.table.Reserve(6), Grant::kOk);
  kv_.SwapIn(*base, reused.swapped, reused.table, /*owner=*/42);

  const std::vector<KvOp> ops = TakeOps(kv_);
  ASSERT_EQ(ops.size(), 2);
  const auto& swap_in = std::get<SwapInOp>(ops[1]);
  EXPECT_EQ(swap_in.from, std::get<SwapOutOp>(ops[0]).to);
  EXPECT_THAT(swap_in.pages, ElementsAreArray(reused.table.pages()));
  EXPECT_EQ(swap_in.owner, 42);
}

TEST_F(KvManagerTest, ForeignKvStaysForeignInForksUntilItIsComputedAgain) {
  KvHandle session = kv_.Keep(Table(8), {.is_foreign = true});
  session = kv_.Fork(*session, 6, {});
  Provenance provenance;
  kv_.Reuse(tokens_, kNoTenant, provenance, session.get(), 6);
  EXPECT_TRUE(provenance.is_foreign);

  ASSERT_TRUE(kv_.EvictSession());
  kv_.Reuse(tokens_, kNoTenant, provenance, session.get(), 6);
  EXPECT_FALSE(provenance.is_foreign);
}

TEST_F(KvManagerTest, APageCanBeFreedOnlyIfAllItsHoldersGiveItUp) {
  const KvHandle session = kv_.Keep(Table(12), {});
  Provenance provenance;
  const PageTable running = kv_.Reuse(tokens_, kNoTenant, provenance, session.get(), 8).table;
  const PageTable* const victims[] = {&running};
  EXPECT_EQ(kv_.CountReclaimablePages(), 1);
  EXPECT_FALSE(kv_.CanFree(2, {}));
  EXPECT_TRUE(kv_.CanFree(3, victims));
  EXPECT_FALSE(kv_.CanFree(4, victims));
}

TEST_F(KvManagerTest, AnEditKeepsThePagesThatItDoesNotChangeAndWritesNoSharedOne) {
  const PageTable original = Table(12);
  PageTable edited = original.Fork();
  const EditPlan plan(Removal({5, 7}, 12, Gaps::kKeep), {}, 12, kv_.page_size());
  ASSERT_EQ(kv_.Edit(edited, plan), Grant::kOk);

  EXPECT_EQ(edited.num_tokens(), 10);
  EXPECT_EQ(edited.SharedPages(), std::vector{original.pages()[0]});
  EXPECT_EQ(plan.provenance().NumShareable(10), 5);
  const auto op = std::get<EditOp>(TakeOps(kv_).at(0));
  EXPECT_THAT(op.old_pages, ElementsAreArray(original.pages()));
  EXPECT_THAT(op.new_pages, ElementsAreArray(edited.pages()));
}

// The key of the second page of `tokens`, in a new index that holds `num_others` other pages.
PrefixKey KeyOf(uint64_t model_key, CacheScope scope, std::span<const Token> tokens,
                int num_others = 0) {
  PrefixIndex index(/*num_pages=*/2 + num_others, /*page_size=*/4, model_key, ~uint64_t{0});
  for (int i = 0; i < num_others; ++i) index.Insert(index.Root({}), SomeTokens(4, 100 + i), i);
  index.Insert(index.Root(scope), tokens.first(4), num_others);
  index.Insert(index.PrefixOf(num_others), tokens.last(4), num_others + 1);
  return index.PrefixOf(num_others + 1).key;
}

TEST(PrefixKeyTest, DependsOnModelNumericsScopeAndTokensAndNotOnTheWorkersHistory) {
  const uint64_t model = ModelKey({.weights = "3fa2"}, "avx2");
  std::vector<Token> tokens = SomeTokens(8);
  const PrefixKey key = KeyOf(model, {}, tokens);
  EXPECT_EQ(KeyOf(model, {}, tokens, /*num_others=*/5), key);
  EXPECT_NE(KeyOf(ModelKey({.weights = "91c0"}, "avx2"), {}, tokens), key);
  EXPECT_NE(KeyOf(ModelKey({.weights = "3fa2"}, "neon"), {}, tokens), key);
  EXPECT_NE(KeyOf(model, {.tenant = 1}, tokens), key);
  EXPECT_NE(KeyOf(model, {.has_long_factors = true}, tokens), key);
  ++tokens.front();
  EXPECT_NE(KeyOf(model, {}, tokens), key);
}

}  // namespace
}  // namespace kvrelay::test
