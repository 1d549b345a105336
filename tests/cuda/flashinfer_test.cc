// Our side of FlashInfer's kernel, against the stand-in in emulation/flashinfer.cc. The emulated
// GPU has four multiprocessors, so four blocks fill it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "kernels/accelerator.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/reference/probe.h"
#include "kernels/reference/reference_backend.h"
#include "tests/cuda/emulation/device.h"

namespace kvrelay::test {
namespace {

// A batch on one back end, with noise for its KV. Two that are made alike have the same inputs.
class PromptStep {
 public:
  struct Chunk {
    int num_past;
    int num_rows;
  };

  PromptStep(Backend& backend, const AttentionSpec& spec, const KvGeometry& geometry,
             const std::vector<Chunk>& chunks)
      : probe_(backend), width_(spec.num_heads * spec.head_dim) {
    for (const auto& [num_past, num_rows] : chunks) {
      const int last_slot = num_past + num_rows - 1;
      qo_indptr_.push_back(qo_indptr_.back() + num_rows);
      kv_indptr_.push_back(kv_indptr_.back() + last_slot / geometry.page_size + 1);
      last_page_len_.push_back(last_slot % geometry.page_size + 1);
    }
    positions_.resize(num_rows());
    pages_.resize(kv_indptr_.back());
    std::iota(pages_.begin(), pages_.end(), 0);
    if (!geometry.layout.has_extents()) std::ranges::reverse(pages_);
    store_ = backend.CreateKvStore(geometry, kv_indptr_.back());
    const int num_slots = kv_indptr_.back() * geometry.page_size;
    for (int layer = 0; layer < geometry.num_layers; ++layer) {
      store_->Scatter({pages_, layer, 0, num_slots}, DType::kF32,
                      probe_.Noise(2 * num_slots * geometry.num_heads * geometry.head_dim).data());
    }
    attention_ = backend.CreateAttention(spec);
    attention_->Reserve({num_rows(), static_cast<int>(chunks.size()), kv_indptr_.back()});
    queries_ = probe_.NoiseRows(num_rows(), width_);
    out_ = probe_.NoiseRows(num_rows(), width_);
  }

  // Makes the last row the sibling of the one before it, in a draft tree.
  void EndInATree() {
    masks_.resize(num_rows());
    masks_.back() = 1;
  }

  // Makes it a batch that a graph may follow: it has masks, and room for every row's logits.
  void AllowAGraph() {
    masks_.resize(num_rows());
    attention_->Reserve({num_rows(), num_rows(), kv_indptr_.back()});
  }

  void Issue(int window = 0) { Issue(window, queries_, out_); }

  std::vector<float> Run(int window = 0) {
    Issue(window);
    return Fetch(out_);
  }

  // As Run(), with queries and results in `dtype`, in rows that are longer than they need be.
  std::vector<float> RunIn(DType dtype, int query_padding, int out_padding) {
    const std::vector<float> queries = Fetch(queries_);
    const int query_stride = width_ + query_padding, out_stride = width_ + out_padding;
    std::vector<float> words(num_rows() * query_stride / 2);
    const Rows on_host{words.data(), num_rows(), width_, query_stride, dtype};
    for (int row = 0; row < num_rows(); ++row) {
      Convert(&queries[row * width_], DType::kF32, on_host.Slice(row, 1).data, dtype, width_);
    }
    const std::unique_ptr<Buffer> narrow = probe_.backend().Upload(words);
    const Rows out_words = probe_.NoiseRows(num_rows(), out_stride / 2);
    Issue(/*window=*/0, {narrow->data(), num_rows(), width_, query_stride, dtype},
          {out_words.data, num_rows(), width_, out_stride, dtype});
    words = Fetch(out_words);
    std::vector<float> out(queries.size());
    for (int row = 0; row < num_rows(); ++row) {
      Convert(&words[row * out_stride / 2], dtype, &out[row * width_], DType::kF32, width_);
    }
    return out;
  }

 private:
  int num_rows() const { return qo_indptr_.back(); }

  void Issue(int window, Rows queries, Rows out) {
    batch_ = {positions_, qo_indptr_, kv_indptr_, pages_, last_page_len_, masks_};
    attention_->Plan(batch_, *store_);
    attention_->Attend(store_->geometry().num_layers - 1, window, queries, out);
  }

  std::vector<float> Fetch(Rows rows) {
    const std::span<const float> values = probe_.backend().Download(rows);
    return {values.begin(), values.end()};
  }

  Probe probe_;
  const int width_;
  std::vector<int32_t> qo_indptr_ = {0}, kv_indptr_ = {0}, last_page_len_, positions_;
  std::vector<PageId> pages_;
  std::vector<uint32_t> masks_;
  PagedBatch batch_;
  std::unique_ptr<KvStore> store_;
  std::unique_ptr<Attention> attention_;
  Rows queries_, out_;
};

class FlashInferTest : public testing::Test {
 protected:
  FlashInferTest() {
    warnings.clear();
    emulation::counts.num_flashinfer_rows = 0;
    setenv("KVRELAY_FLASHINFER", "always", /*replace=*/1);
  }
  ~FlashInferTest() override {
    unsetenv("KVRELAY_FLASHINFER");
    unsetenv("KVRELAY_EMULATED_GPU");
  }

  std::optional<std::string> Check() {
    return gpu_->accelerator()->CheckAttention(spec_, geometry_);
  }

  static void ExpectClose(const std::vector<float>& actual, const std::vector<float>& expected) {
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) ASSERT_NEAR(actual[i], expected[i], 0.02F) << i;
  }

  // Compares a step with the reference, and returns how many of its rows FlashInfer took.
  int64_t RowsTaken(const std::vector<PromptStep::Chunk>& chunks, int window = 0,
                    bool ends_in_a_tree = false) {
    PromptStep actual(*gpu_, spec_, geometry_, chunks);
    PromptStep expected(*reference_, spec_, geometry_, chunks);
    if (ends_in_a_tree) {
      actual.EndInATree();
      expected.EndInATree();
    }
    const int64_t before = emulation::counts.num_flashinfer_rows;
    ExpectClose(actual.Run(window), expected.Run(window));
    return emulation::counts.num_flashinfer_rows - before;
  }

  static inline std::vector<std::string> warnings;
  const std::unique_ptr<Backend> gpu_ =
      CreateCudaBackend(0, [](const std::string& text) { warnings.push_back(text); }).backend;
  const std::unique_ptr<Backend> reference_ = CreateReferenceBackend();
  // Tiles end in the middle of a row, and 128 rows make three blocks.
  AttentionSpec spec_{.num_heads = 3, .num_kv_heads = 1, .head_dim = 64, .score_scale = 0.7F};
  KvGeometry geometry_{2, 1, 64, 16, DType::kF16};
};

TEST_F(FlashInferTest, IsOffUntilItHasPassedAtTheSameShape) {
  EXPECT_EQ(RowsTaken({{5, 130}}), 0);
  ASSERT_EQ(Check(), std::nullopt);
  EXPECT_THAT(warnings, testing::IsEmpty());
  EXPECT_EQ(RowsTaken({{5, 130}}), 130);
  geometry_.page_size = 8;
  EXPECT_EQ(RowsTaken({{5, 130}}), 0);
  geometry_ = {2, 1, 64, 16, DType::kBF16};
  EXPECT_EQ(RowsTaken({{5, 130}}), 0);
}

TEST_F(FlashInferTest, TakesTheLongChunksOfAMixedStep) {
  spec_ = {.num_heads = 4, .num_kv_heads = 2, .head_dim = 128, .score_scale = 0.5F};
  geometry_ = {2, 2, 128, 5, DType::kBF16};
  ASSERT_EQ(Check(), std::nullopt);
  for (const int window : {0, 33}) {
    EXPECT_EQ(RowsTaken({{300, 1}, {41, 129}, {700, 1}, {90, 40}, {0, 128}, {500, 2}}, window),
              129 + 128);
  }
}

TEST_F(FlashInferTest, TakesOnlyChunksThatFillTheDevice) {
  ASSERT_EQ(Check(), std::nullopt);
  EXPECT_EQ(RowsTaken({{0, 128}}), 0);
  EXPECT_EQ(RowsTaken({{0, 128}, {0, 127}}), 0);
  EXPECT_EQ(RowsTaken({{0, 128}, {128, 128}}), 256);
  // With a longer history, a chunk must fill it alone.
  EXPECT_EQ(RowsTaken({{129, 128}, {200, 129}}), 129);
}

TEST_F(FlashInferTest, LeavesTreesCapsSinksAndContiguousLayoutsToOurKernels) {
  ASSERT_EQ(Check(), std::nullopt);
  EXPECT_EQ(RowsTaken({{0, 130}, {0, 131}}, /*window=*/0, /*ends_in_a_tree=*/true), 130);
  spec_.score_cap = 2;
  EXPECT_EQ(RowsTaken({{0, 130}}), 0);
  spec_.score_cap = 0;
  spec_.sinks.assign(6, 1.0F);
  EXPECT_EQ(RowsTaken({{0, 130}}), 0);
  spec_.sinks.clear();
  geometry_.layout = {.num_extents = 1, .extent_pages = 16};
  EXPECT_EQ(RowsTaken({{0, 130}}), 0);
}

TEST_F(FlashInferTest, TakesNothingFromABatchThatAGraphMayFollow) {
  ASSERT_EQ(Check(), std::nullopt);
  PromptStep step(*gpu_, spec_, geometry_, {{0, 130}});
  step.AllowAGraph();
  const int64_t before = emulation::counts.num_flashinfer_rows;
  step.Run();
  EXPECT_EQ(emulation::counts.num_flashinfer_rows, before);
}

TEST_F(FlashInferTest, ConvertsOnlyRowsThatItCannotUseWhereTheyAre) {
  ASSERT_EQ(Check(), std::nullopt);
  const std::vector<float> expected = PromptStep(*reference_, spec_, geometry_, {{9, 130}}).Run();
  PromptStep step(*gpu_, spec_, geometry_, {{9, 130}});
  ExpectClose(step.Run(), expected);
  const auto count_kernels = [&](DType dtype, int query_padding, int out_padding) {
    const int64_t before = emulation::counts.num_kernels_run;
    ExpectClose(step.RunIn(dtype, query_padding, out_padding), expected);
    return emulation::counts.num_kernels_run - before;
  };
  const int64_t direct = count_kernels(DType::kF16, 128, 0);
  EXPECT_EQ(count_kernels(DType::kF16, 2, 0), direct + 1);  // Misaligned queries.
  EXPECT_EQ(count_kernels(DType::kF16, 128, 8), direct + 1);
  EXPECT_EQ(count_kernels(DType::kBF16, 128, 0), direct + 2);
}

TEST_F(FlashInferTest, AStepNeitherAllocatesNorWaits) {
  ASSERT_EQ(Check(), std::nullopt);
  PromptStep step(*gpu_, spec_, geometry_, {{0, 129}, {3, 129}});
  gpu_->Finish();
  const emulation::Counts before = emulation::counts;
  step.Issue();
  // The emulation runs work only when something waits for it.
  EXPECT_EQ(emulation::counts.num_flashinfer_rows, before.num_flashinfer_rows);
  gpu_->Finish();
  EXPECT_EQ(emulation::counts.num_flashinfer_rows, before.num_flashinfer_rows + 258);
  EXPECT_EQ(emulation::counts.num_allocations, before.num_allocations);
}

TEST_F(FlashInferTest, ByDefaultServesOnlyWhereOurKernelForHopperDoesNot) {
  unsetenv("KVRELAY_FLASHINFER");
  ASSERT_EQ(Check(), std::nullopt);
  EXPECT_EQ(RowsTaken({{0, 130}}), 0);
  setenv("KVRELAY_EMULATED_GPU", "wrong_warpgroups", /*replace=*/1);
  ASSERT_EQ(Check(), std::nullopt);
  EXPECT_EQ(RowsTaken({{0, 130}}), 130);
}

TEST_F(FlashInferTest, TheEnvironmentCanKeepItFromEverRunning) {
  setenv("KVRELAY_FLASHINFER", "off", /*replace=*/1);
  setenv("KVRELAY_EMULATED_GPU", "wrong_warpgroups", /*replace=*/1);
  ASSERT_EQ(Check(), std::nullopt);
  RowsTaken({{0, 130}});
  EXPECT_EQ(emulation::counts.num_flashinfer_rows, 0);
}

TEST_F(FlashInferTest, AKernelThatFailsItsCheckGivesAWarningAndIsNotUsed) {
  for (const char* fault : {"refuses", "ignores_pages", "ignores_history", "ignores_window",
                            "ignores_stride", "ignores_length"}) {
    SCOPED_TRACE(fault);
    warnings.clear();
    setenv("KVRELAY_EMULATED_GPU", (std::string("flashinfer_") + fault).c_str(), /*replace=*/1);
    ASSERT_EQ(Check(), std::nullopt);
    EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr("not using FlashInfer")));
    EXPECT_EQ(RowsTaken({{5, 130}}), 0);
  }
}

TEST_F(FlashInferTest, AFaultOfTheDeviceIsAnErrorThatNamesTheWayOut) {
  setenv("KVRELAY_EMULATED_GPU", "flashinfer_traps", /*replace=*/1);
  EXPECT_THAT(Check(), testing::Optional(testing::HasSubstr("KVRELAY_FLASHINFER=off")));
}

TEST_F(FlashInferTest, TheSurveySaysWhetherWorkersWillTryIt) {
  EXPECT_THAT(SurveyCuda().devices.front().text, testing::HasSubstr("FlashInfer"));
  unsetenv("KVRELAY_FLASHINFER");
  EXPECT_THAT(SurveyCuda().devices.front().text, testing::Not(testing::HasSubstr("FlashInfer")));
}

}  // namespace
}  // namespace kvrelay::test
