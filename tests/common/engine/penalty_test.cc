#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "kernels/host_sampler.h"
#include "tests/common/engine/rig.h"

namespace kvrelay::test {
namespace {

// Takes each sample twice: from every token, and with the tokens that were counted wiped out.
class CheckingSampler final : public Sampler {
 public:
  void Sample(Rows logits, std::span<const SampleRequest> samples,
              std::span<SampleResult> results) override {
    for (size_t i = 0; i < samples.size(); ++i) {
      const SamplingPoint& point = samples[i].point;
      const int num_read = std::ssize(point.counts) + std::ssize(point.tokens) - point.num_counted;
      most_read = std::max(most_read, num_read);

      SampleRequest plain = samples[i], wiped = samples[i];
      plain.point.counts = {};
      plain.point.num_counted = 0;
      std::vector<Token> tokens(point.tokens.begin(), point.tokens.end());
      std::fill_n(tokens.begin(), point.num_counted, 0);
      wiped.point.tokens = tokens;
      SampleResult expected;
      sampler_.Sample(logits, {&plain, 1}, {&expected, 1});
      sampler_.Sample(logits, {&wiped, 1}, results.subspan(i, 1));
      EXPECT_EQ(results[i].token, expected.token);
    }
  }

  static inline int most_read = 0;  // The most tokens and counts that one sample has read.

 private:
  HostSampler sampler_;
};

class CheckedModel final : public Model {
 public:
  const ModelInfo& info() const override { return model_.info(); }
  Rows Forward(const Batch& batch, KvStore& store, absl::FunctionRef<void(int)> stored) override {
    return model_.Forward(batch, store, stored);
  }
  std::span<const float> Embed(std::span<const Token>) override { return {}; }
  std::unique_ptr<Sampler> CreateSampler() override { return std::make_unique<CheckingSampler>(); }

 private:
  ChainModel model_;
};

TEST(PenaltyTest, AWindowedChoiceIsPenalisedForAllItsTokensAtACostThatDoesNotGrow) {
  constexpr int kMaxDrafts = 3;
  CheckedModel model;
  const auto backend = CreateReferenceBackend();
  const auto store = backend->CreateKvStore(model.info().Geometry(kPageSize, DType::kF32), 16);
  Engine engine(model, *store, {.max_drafts = kMaxDrafts, .ignores_draft_costs = true});
  const GenerateTask task{
      .sampling = {.repetition_penalty = 1.5F, .presence_penalty = 1, .frequency_penalty = 0.3F},
      .stop = {.max_tokens = 1500},
      .num_choices = 2};
  ASSERT_OK(
      engine.Submit({.input = {SomeTokens(30)}, .task = task, .window = Window{1, 2, kPageSize}},
                    [](const RequestUpdate&) {}));
  while (engine.Step()) {
  }
  EXPECT_EQ(engine.stats().totals.num_generated_tokens, 2 * 1500);
  // The drafts that a step accepts are counted only after it.
  EXPECT_LE(CheckingSampler::most_read, ChainModel::kVocabSize + kMaxDrafts);
}

}  // namespace
}  // namespace kvrelay::test
