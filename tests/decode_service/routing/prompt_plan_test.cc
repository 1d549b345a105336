#include "decode_service/routing/plan/prompt_plan.h"

#include <gmock/gmock.h>

#include <random>

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

constexpr int kPlanLayers = 30;
constexpr PromptToPlan kLongPrompt{
    .num_tokens = 1000, .num_layers = kPlanLayers, .may_upload = true};
constexpr WorkerOffer kIdle{.seconds_per_token = 1e-3, .wire_seconds_per_token = 1e-5};

WorkerOffer Changed(void (*change)(WorkerOffer&)) {
  WorkerOffer offer = kIdle;
  change(offer);
  return offer;
}

// Each stage's worker and number of layers.
std::vector<std::pair<int, int>> StagesOf(const PromptPlan& plan) {
  std::vector<std::pair<int, int>> stages;
  for (const auto& [worker, layers, offers_history] : plan.stages) {
    stages.emplace_back(worker, std::min(layers.end, kPlanLayers) - layers.begin);
  }
  return stages;
}

PromptPlan PlanWith(const std::vector<WorkerOffer>& offers, const WorkerOffer& here = kIdle,
                    const PromptToPlan& prompt = kLongPrompt) {
  return PlanPrompt(prompt, here, offers);
}

TEST(PromptPlanTest, IdleWorkersShareALongPromptInProportionToTheirSpeeds) {
  const PromptPlan pair = PlanWith({kIdle});
  EXPECT_THAT(StagesOf(pair), ElementsAre(Pair(0, 15)));
  EXPECT_NEAR(pair.seconds, 17.0 / 32, 0.01);  // (c + 1) / 2c for c steps
  EXPECT_THAT(StagesOf(PlanWith({kIdle}, {.seconds_per_token = 2e-3})), ElementsAre(Pair(0, 20)));
  EXPECT_THAT(StagesOf(PlanWith({kIdle, kIdle})), ElementsAre(Pair(0, 10), Pair(1, 10)));
}

TEST(PromptPlanTest, APromptThatWouldGainLittleGoesWholeToTheFirstPrefillWorker) {
  const WorkerOffer a_bit_faster = Changed([](auto& offer) { offer.seconds_per_token *= 0.9; });
  EXPECT_THAT(StagesOf(PlanWith({kIdle, a_bit_faster}, kIdle, {0, 30, kPlanLayers})),
              ElementsAre(Pair(0, 30)));
  EXPECT_THAT(StagesOf(PlanWith({kIdle}, {.seconds_per_token = 20e-3})), ElementsAre(Pair(0, 30)));
}

TEST(PromptPlanTest, ALongQueueOrASlowLinkKeepsThePromptHere) {
  EXPECT_THAT(PlanWith({Changed([](auto& offer) { offer.queue_seconds = 2; })}).stages, IsEmpty());
  EXPECT_THAT(PlanWith({Changed([](auto& offer) { offer.wire_seconds_per_token = 0.1; })}).stages,
              IsEmpty());
}

TEST(PromptPlanTest, AWorkerWithOtherBitsTakesAWholePromptOrNone) {
  WorkerOffer other = Changed([](auto& offer) { offer.has_equal_bits = false; });
  EXPECT_THAT(StagesOf(PlanWith({other})), ElementsAre(Pair(0, 30)));
  other.role = WorkerOffer::kIdlePeer;
  other.num_cached_tokens = 900;
  const PromptPlan plan = PlanWith({other});
  EXPECT_TRUE(plan.stages.empty() && !plan.pull);
}

TEST(PromptPlanTest, ABusyPeerGivesItsPrefixIfThatIsQuickerAndComputesNothing) {
  WorkerOffer peer = Changed([](auto& offer) { offer.role = WorkerOffer::kBusyPeer; });
  peer.num_cached_tokens = 800;
  const PromptPlan plan =
      PlanWith({peer}, kIdle, {0, 1000, kPlanLayers, true, false, /*max_streams=*/4, 300});
  ASSERT_TRUE(plan.pull);
  EXPECT_EQ(plan.pull->end, 800);
  EXPECT_EQ(plan.pull->num_streams, 2);
  EXPECT_THAT(plan.stages, IsEmpty());
  peer.wire_seconds_per_token = 1e-3;
  EXPECT_FALSE(PlanWith({peer}).pull);
}

TEST(PromptPlanTest, TheHistoryIsUploadedOnlyIfThatIsAllowedAndMuchQuicker) {
  const WorkerOffer slow_here{.seconds_per_token = 1};
  PromptToPlan prompt{900, 1000, kPlanLayers, /*may_upload=*/true};
  EXPECT_TRUE(PlanWith({kIdle}, slow_here, prompt).stages.at(0).offers_history);
  const WorkerOffer far = Changed([](auto& offer) { offer.wire_seconds_per_token = 5e-4; });
  EXPECT_FALSE(PlanWith({far}, slow_here, prompt).stages.at(0).offers_history);
  prompt.may_upload = false;
  EXPECT_FALSE(PlanWith({kIdle}, slow_here, prompt).stages.at(0).offers_history);
}

TEST(PromptPlanTest, EveryPlanIsWellFormedAndNotMuchSlowerThanComputingHere) {
  std::mt19937 random(1);
  const auto around = [&](double value) {
    return value * std::exp2(static_cast<int>(random() % 9) - 4);
  };
  for (int i = 0; i < 5000; ++i) {
    PromptToPlan prompt{.num_tokens = 1 + static_cast<int>(random() % 3000),
                        .num_layers = 1 + static_cast<int>(random() % 40),
                        .may_upload = random() % 2 == 0};
    prompt.first_position = random() % 2 * (random() % prompt.num_tokens);
    std::vector<WorkerOffer> offers(random() % 8);
    for (WorkerOffer& offer : offers) {
      offer = {random() % 2 * around(0.2),
               around(1e-3),
               static_cast<WorkerOffer::Role>(random() % 3),
               static_cast<int>(random() % 2 * (random() % 3500)),
               around(5e-5),
               random() % 5 > 0};
    }
    const WorkerOffer here{random() % 2 * around(0.2), around(1e-3)};
    const PromptPlan plan = PlanPrompt(prompt, here, offers);

    const double alone =
        here.queue_seconds + (prompt.num_tokens - prompt.first_position) * here.seconds_per_token;
    ASSERT_LE(plan.seconds, std::max(alone / (1 - kMinGainShare), alone + kMinGainSeconds));
    int next_layer = 0;
    for (const auto& [worker, layers, offers_history] : plan.stages) {
      ASSERT_EQ(layers.begin, std::exchange(next_layer, layers.end));
      ASSERT_TRUE(layers.begin < layers.end &&
                  (layers.has_last() || layers.end < prompt.num_layers));
      ASSERT_NE(offers.at(worker).role, WorkerOffer::kBusyPeer);
      ASSERT_TRUE(offers[worker].has_equal_bits || layers.is_all());
      ASSERT_TRUE(prompt.may_upload || !offers_history);
      ASSERT_TRUE(prompt.may_upload || layers.has_first() ||
                  (prompt.first_position == 0 && !plan.pull));
    }
  }
}

}  // namespace
}  // namespace kvrelay::test
