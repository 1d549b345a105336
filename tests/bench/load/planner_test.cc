// The fleet simulation, against what queueing arithmetic gives.
#include <gtest/gtest.h>

#include "bench/load/headline.h"
#include "bench/load/planner/fleet_sizing.h"

namespace kvrelay::load {
namespace {

// A prompt token takes 1 ms, and a step of streams 10 ms however many they are.
constexpr WorkerSpeeds kSpeeds{.prefill = {1e-3},
                               .decode = {1e-3},
                               .weights_seconds = 0.01,
                               .num_layers = 30,
                               .num_pool_tokens = 1 << 20};

// Equal requests that share nothing, one a second.
Plan Steady(int num_prompt_tokens, int num_output_tokens) {
  Plan plan{.rate = 1};
  for (uint64_t i = 0; i < 1000; ++i) {
    plan.requests.push_back(
        {.at_s = 1.0 * i, .passages = {{i, num_prompt_tokens}}, .max_tokens = num_output_tokens});
  }
  return plan;
}

TEST(FleetSizerTest, WithLooseLimitsTheGoodputIsThePromptsThatTheWorkersCanCompute) {
  const Plan plan = Steady(500, 1);
  const FleetSizer sizer(plan, kSpeeds, {"", 2000, 1000});
  EXPECT_NEAR(sizer.Predict({0, 1}).goodput, 2, 0.06);
  EXPECT_NEAR(sizer.Predict({0, 3000}).goodput, 6000, 300);
  EXPECT_TRUE(sizer.Predict({0, 1}).first_token_binds);
  EXPECT_EQ(sizer.Smallest(9, /*is_split=*/false)->arrangement, (Arrangement{0, 5}));
  EXPECT_NEAR(sizer.Smallest(4000, false)->arrangement.num_decode, 2000, 100);
}

TEST(FleetSizerTest, ALimitLongerThanTheRunDoesNotHideAGrowingQueue) {
  const Plan plan = Steady(500, 1);
  EXPECT_NEAR(FleetSizer(plan, kSpeeds, {"", 1e9, 1e9}).Predict({0, 1}).goodput, 2, 0.06);
}

TEST(FleetSizerTest, ATightLimitPerTokenFavoursTheSplit) {
  const Plan plan = Steady(500, 100);
  const FleetSizer sizer(plan, kSpeeds, {"", 2000, 14});
  // Unsplit, a stream of one second fails if it meets a whole prompt.
  const Prediction unsplit = sizer.Predict({0, 2}), split = sizer.Predict({1, 1});
  EXPECT_FALSE(unsplit.first_token_binds);
  EXPECT_LT(unsplit.goodput, 2);
  EXPECT_GT(split.goodput, 2);
  EXPECT_GT(split.at_goodput.remote_tokens_per_request, 250);
}

TEST(FleetSizerTest, OnlySharingAPromptMeetsALimitThatOneWorkerMissesAtRest) {
  const Plan plan = Steady(1000, 1);
  const FleetSizer sizer(plan, kSpeeds, {"", 700, 100});
  EXPECT_EQ(sizer.Smallest(0.1, /*is_split=*/false), std::nullopt);
  EXPECT_GT(sizer.Predict({1, 1}).goodput, 0.1);
}

TEST(HeadlineTest, OverlappingRequestsMakeARoleBusyOnlyOnce) {
  const load::Run run{.records = {{.start_s = 0, .first_token_ms = 2000, .total_ms = 3000},
                                  {.start_s = 1, .first_token_ms = 3000, .total_ms = 9000}}};
  EXPECT_DOUBLE_EQ(BusySharesOf(run).prefill, 0.4);
  EXPECT_DOUBLE_EQ(BusySharesOf(run).decode, 0.7);
}

}  // namespace
}  // namespace kvrelay::load
