// What only the CPU back end has: a choice of targets, the loops behind the ceilings, huge pages.

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <numeric>

#include "kernels/cpu/cpu_kv_store.h"
#include "kernels/cpu/recurrence_tasks.h"
#include "kernels/cpu/targets.h"

namespace kvrelay {
namespace {

const KernelTable& Best() { return *SupportedKernels().front(); }

TEST(TargetsTest, TheBestTargetIsTheDefault) {
  const CpuBackendResult result = CreateCpuBackend({});
  ASSERT_NE(result.backend, nullptr);
  EXPECT_EQ(result.backend->name(), "cpu-" + CpuTargets().front());
  EXPECT_TRUE(result.problems.empty());
}

TEST(TargetsTest, AnUnknownTargetIsRefusedWithTheChoices) {
  const CpuBackendResult result = CreateCpuBackend({.target = "mmx"});
  EXPECT_EQ(result.backend, nullptr);
  ASSERT_EQ(result.problems.size(), 1);
  EXPECT_NE(result.problems[0].find("\"mmx\"; choose from: " + CpuTargets()[0]), std::string::npos);
}

TEST(TargetsTest, ZeroThreadsAreRefused) {
  const CpuBackendResult result = CreateCpuBackend({.num_threads = 0});
  EXPECT_EQ(result.backend, nullptr);
  EXPECT_EQ(result.problems, std::vector<std::string>{"the number of threads is 0; use 1 or more"});
}

void ExpectPassedOver(KernelTable broken, const std::string& op) {
  broken.name = "broken";
  const KernelTable* const candidates[] = {&broken, &Best()};
  const CpuBackendResult result = CreateCpuBackendFrom(candidates, {});
  ASSERT_NE(result.backend, nullptr);
  EXPECT_EQ(result.backend->name(), std::string("cpu-") + Best().name);
  ASSERT_EQ(result.problems.size(), 1) << op;
  EXPECT_TRUE(result.problems[0].starts_with("broken failed its check: " + op))
      << result.problems[0];
  EXPECT_EQ(CreateCpuBackendFrom(candidates, {.target = "broken"}).backend, nullptr);
}

// The broken target changes the arguments of each op of one type with `spoil`.
template <typename SomeOp>
void ExpectWrongOpIsPassedOver(void (*spoil)(SomeOp&)) {
  static void (*current_spoil)(SomeOp&) = nullptr;
  current_spoil = spoil;
  KernelTable table = Best();
  table.run_op = [](const Op& op, const CpuOpContext& context) {
    Op spoiled = op;
    if (auto* const target = std::get_if<SomeOp>(&spoiled)) current_spoil(*target);
    Best().run_op(spoiled, context);
  };
  ExpectPassedOver(table, std::string(SomeOp::kName));
}

TEST(TargetsTest, ATargetWithAnyWrongKernelIsPassedOver) {
  KernelTable table = Best();
  table.multiply = [](const MatMulTask& task) {
    MatMulTask shorter = task;
    --shorter.output.out.num_cols;
    Best().multiply(shorter);
  };
  ExpectPassedOver(table, "MatMul");

  table = Best();
  table.attend = [](const AttentionTask& task) {
    AttentionTask hotter = task;
    hotter.score_scale *= 1.01F;
    Best().attend(hotter);
  };
  ExpectPassedOver(table, "Attend");

  table = Best();
  table.rotate = [](const float*, int, float*) {};
  ExpectPassedOver(table, "RotateAndStore");

  table = Best();
  table.update_strip = [](const StripTask& task) {
    StripTask swapped = task;
    std::swap(swapped.strengths, swapped.decays);
    Best().update_strip(swapped);
  };
  ExpectPassedOver(table, "Recurrence");

  ExpectWrongOpIsPassedOver<NormalizeOp>([](NormalizeOp& op) { op.epsilon = NAN; });
  ExpectWrongOpIsPassedOver<ActivateOp>([](ActivateOp& op) { op.activation = Activation::kSilu; });
  ExpectWrongOpIsPassedOver<ScaleOp>([](ScaleOp& op) { op.mode = WriteMode::kOverwrite; });
  ExpectWrongOpIsPassedOver<SoftCapOp>([](SoftCapOp& op) { op.x.num_rows = 0; });
}

TEST(TargetsTest, ATargetThatIsWrongOnlyWithBf16InputsIsPassedOverForThem) {
  KernelTable table = Best();
  table.pack_tile = [](InputForm form, Rows x, int depth, float* tile) {
    Best().pack_tile(form, x, depth, tile);
    if (form != InputForm::kF32) tile[0] = 0;
  };
  const KernelTable* const candidates[] = {&table};
  EXPECT_NE(CreateCpuBackendFrom(candidates, {.activations = DType::kF32}).backend, nullptr);
  EXPECT_EQ(CreateCpuBackendFrom(candidates, {.activations = DType::kBF16}).backend, nullptr);
}

TEST(TargetsTest, OptionalInstructionsThatRoundInAnotherWayArePassedOver) {
  KernelTable table = Best();
  table.features |= kByteDot;
  table.attend = [](const AttentionTask& task) {
    AttentionTask nudged = task;
    nudged.score_scale = std::nextafter(task.score_scale, 1.0F);
    Best().attend(nudged);
  };
  ExpectPassedOver(table, "Attend");
}

TEST(CeilingsTest, TheLoopsDoAllTheWorkThatIsCounted) {
  std::vector<uint32_t> words(8 * 3 * 16);
  std::iota(words.begin(), words.end(), 1);
  for (const KernelTable* kernels : SupportedKernels()) {
    EXPECT_NE(kernels->f32_peak.run, nullptr);
    for (const PeakLoop& loop : {kernels->f32_peak, kernels->bf16_peak, kernels->int8_peak}) {
      if (loop.run == nullptr) continue;
      EXPECT_EQ(loop.run(10) - loop.run(0), 5 * loop.flops_per_round) << kernels->name;
    }
    for (const int num_streams : {1, 2, 4, 8}) {
      EXPECT_EQ(kernels->read_streams(std::as_bytes(std::span(words)), num_streams, 1024),
                words.size() * (words.size() + 1) / 2);
    }
  }
}

TEST(CpuKvStoreTest, ASheetLiesWherePageMemoryAccountsForItInEveryLayout) {
  struct Case {
    int page_size;
    PoolLayout layout;
    int group_pages;
  };
  constexpr int kNumPages = 70;
  for (const auto& [page_size, layout, group_pages] :
       {Case{16, {}, 16}, {48, {}, 4}, {512, {}, 1}, {16, {9, 8}, 8}, {16, {2, 64, true}, 64}}) {
    // Two layers of three heads, each of 8 elements in f16.
    const CpuKvStore store({2, 3, 8, page_size, DType::kF16, layout}, kNumPages);
    const SheetArray sheets{0, group_pages, 12, int64_t{16} * page_size};
    const std::byte* const start = store.Sheet(0, 0, 0, KvHalf::kKeys);
    for (PageId page = 0; page < layout.NumIds(kNumPages); ++page) {
      for (int sheet = 0; sheet < sheets.sheets_per_page; ++sheet) {
        const KvHalf half = sheet % 2 == 0 ? KvHalf::kKeys : KvHalf::kValues;
        ASSERT_EQ(store.Sheet(page, sheet / 6, sheet / 2 % 3, half) - start,
                  sheets.OffsetOf(page, sheet))
            << "page " << page << " in groups of " << group_pages;
      }
    }
  }
}

TEST(CpuKvStoreTest, DiscardingReleasesOnlyTheMemoryOfUnusedPages) {
  // A group of 16 pages is one huge page. Pages 21 and 69 are in use.
  constexpr int kNumPages = 70;
  CpuKvStore store({.num_layers = 4, .num_heads = 4, .head_dim = 128, .page_size = 16}, kNumPages);
  const auto first_byte = [&](PageId page) { return store.Sheet(page, 3, 3, KvHalf::kValues); };
  std::vector<PageId> unused;
  for (PageId page = 0; page < kNumPages; ++page) {
    ASSERT_TRUE(store.Commit(page));
    *first_byte(page) = std::byte{1};
    if (page != 21 && page != 69) unused.push_back(page);
  }
  store.Discard(unused);
  for (PageId page = 0; page < kNumPages; ++page) {
    EXPECT_EQ(*first_byte(page) == std::byte{1}, page / 16 == 1 || page / 16 == 4) << page;
  }
}

}  // namespace
}  // namespace kvrelay
