#include "kernels/host_sampler.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>
#include <random>

namespace kvrelay {
namespace {

// Probabilities 0.1, 0.4, 0.05, 0.3 and 0.15.
const std::vector<float> kLogits = {std::log(0.1f) + 9, std::log(0.4f) + 9, std::log(0.05f) + 9,
                                    std::log(0.3f) + 9, std::log(0.15f) + 9};

void ExpectShares(SamplingParams params, std::vector<double> weights,
                  const SamplingPoint& point = {}) {
  constexpr int kDraws = 20'000;
  HostSampler sampler;
  std::vector<double> shares(kLogits.size());
  for (params.seed = 0; params.seed < kDraws; ++params.seed) {
    shares[*sampler.Pick(kLogits, params, point)] += 1.0 / kDraws;
  }
  double total = 0;
  for (const double weight : weights) total += weight;
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] /= total;
    EXPECT_EQ(shares[i] == 0, weights[i] == 0) << "token " << i;
    EXPECT_NEAR(shares[i], weights[i], 0.012) << "token " << i;
  }
}

TEST(HostSamplerTest, DrawsFollowTheSoftmax) { ExpectShares({}, {10, 40, 5, 30, 15}); }

TEST(HostSamplerTest, HalfTheTemperatureSquaresTheOdds) {
  ExpectShares({.temperature = 0.5}, {100, 1600, 25, 900, 225});
}

TEST(HostSamplerTest, TopKKeepsTheLikeliest) {
  ExpectShares({.top_k = 2}, {0, 40, 0, 30, 0});
  ExpectShares({.top_k = 99}, {10, 40, 5, 30, 15});
}

TEST(HostSamplerTest, TopPKeepsTheFewestThatReachIt) {
  ExpectShares({.top_p = 0.69f}, {0, 40, 0, 30, 0});
  ExpectShares({.top_p = 0.71f}, {0, 40, 0, 30, 15});
  ExpectShares({.top_p = 1e-30f}, {0, 1, 0, 0, 0});
}

TEST(HostSamplerTest, TopPCountsWhatTopKLeft) {
  ExpectShares({.top_p = 0.55f, .top_k = 2}, {0, 1, 0, 0, 0});
}

TEST(HostSamplerTest, TopKAndTopPCutALargeVocabularyWhereSortingWould) {
  // Token t has the rank (t * 37) % 1000, and a weight of 0.99 to that power.
  std::vector<float> logits(1000);
  for (int token = 0; token < 1000; ++token) logits[token] = token * 37 % 1000 * std::log(0.99f);
  const auto worst_rank = [&](SamplingParams params) {
    HostSampler sampler;
    int worst = 0;
    for (params.seed = 0; params.seed < 1000; ++params.seed) {
      worst = std::max(worst, *sampler.Pick(logits, params, {}) * 37 % 1000);
    }
    return worst;
  };
  EXPECT_EQ(worst_rank({.top_k = 50}), 49);
  EXPECT_EQ(worst_rank({.top_p = 0.5f}), 68);  // 0.99^68 > 0.5 > 0.99^69
}

TEST(HostSamplerTest, MinPIsAShareOfTheLikeliest) {
  ExpectShares({.min_p = 0.3f}, {0, 40, 0, 30, 15});
}

TEST(HostSamplerTest, BiasIsAddedToTheLogit) {
  ExpectShares({.logit_bias = {{2, std::log(4.0f)}, {1, -100}}}, {10, 0, 20, 30, 15});
}

TEST(HostSamplerTest, ExtremeSettingsStillPickTheLikeliest) {
  constexpr float kTiny = std::numeric_limits<float>::denorm_min();
  ExpectShares({.temperature = 0}, {0, 1, 0, 0, 0});
  ExpectShares({.temperature = kTiny}, {0, 1, 0, 0, 0});
  const std::vector<int32_t> tokens = {4};
  EXPECT_EQ(*HostSampler().Pick(kLogits, {.repetition_penalty = kTiny}, {.tokens = tokens}), 4);
}

TEST(HostSamplerTest, RandomnessIsKeyedBySeedChoiceAndPosition) {
  const std::vector<float> flat(100'000);
  const std::vector<int32_t> tokens = {1, 2};
  HostSampler sampler;
  const auto draw = [&](uint64_t seed, int choice, int position) {
    return *sampler.Pick(flat, {.seed = seed}, {choice, std::span(tokens).first(position)});
  };
  const int32_t first = draw(1, 1, 1);
  for (const int32_t other : {draw(2, 1, 1), draw(1, 2, 1), draw(1, 1, 2), draw(2, 0, 1)}) {
    EXPECT_NE(other, first);
  }
  EXPECT_EQ(draw(1, 1, 1), first);
}

TEST(HostSamplerTest, PenaltiesHaveTheirDocumentedSize) {
  const std::vector<int32_t> tokens = {1, 0, 0, 0};  // a prompt of one, then three of output
  const auto winner = [&](std::vector<float> logits, SamplingParams params) {
    params.temperature = 0;
    return *HostSampler().Pick(logits, params, {.tokens = tokens, .num_prompt_tokens = 1});
  };
  EXPECT_EQ(winner({4, 0, 1.9f}, {.repetition_penalty = 2}), 0);
  EXPECT_EQ(winner({4, 0, 2.1f}, {.repetition_penalty = 2}), 2);
  EXPECT_EQ(winner({-9, -1, -1.9f}, {.repetition_penalty = 2}), 2);
  EXPECT_EQ(winner({4, 0, 2.9f}, {.presence_penalty = 1}), 0);
  EXPECT_EQ(winner({4, 0, 3.1f}, {.presence_penalty = 1}), 2);
  EXPECT_EQ(winner({4, 0, 0.9f}, {.frequency_penalty = 1}), 0);
  EXPECT_EQ(winner({4, 0, 1.1f}, {.frequency_penalty = 1}), 2);
}

TEST(HostSamplerTest, ABannedTokenIsNeverDrawn) {
  const std::vector<int32_t> banned = {0, 1, 3, 4};
  const SamplingParams params{.temperature = 1e30f, .logit_bias = {{1, 100}}};
  EXPECT_EQ(*HostSampler().Pick(kLogits, params, {.banned = banned}), 2);
}

TEST(HostSamplerTest, AMaskAppliesBeforeEveryFilterAndWinsOverABias) {
  const uint32_t mask = 0b10101;
  const SamplingPoint point{.allowed = {&mask, 1}};
  ExpectShares({.logit_bias = {{1, 100}}}, {10, 0, 5, 0, 15}, point);
  ExpectShares({.temperature = 0}, {0, 0, 0, 0, 1}, point);
  ExpectShares({.top_k = 2}, {10, 0, 0, 0, 15}, point);
  ExpectShares({.top_p = 0.6f}, {10, 0, 0, 0, 15}, point);
  ExpectShares({.min_p = 0.5f}, {10, 0, 0, 0, 15}, point);
}

TEST(HostSamplerTest, AMaskDrawsWhatBanningTheOtherTokensWouldAtEverySize) {
  std::mt19937 random(1);
  HostSampler sampler;
  for (int vocab_size = 1; vocab_size < 200; ++vocab_size) {
    std::vector<float> logits(vocab_size);
    for (float& logit : logits) logit = static_cast<float>(random() % 50) / 10 - 9;
    std::vector<uint32_t> mask((vocab_size + 31) / 32);
    for (uint32_t& word : mask) word = std::array<uint64_t, 3>{0, ~0U, random()}[random() % 3];
    std::vector<int32_t> banned;
    for (int32_t token = 0; token < vocab_size; ++token) {
      if ((mask[token / 32] & 1U << token % 32) == 0) banned.push_back(token);
    }
    const bool allows_none = std::ssize(banned) == vocab_size;
    EXPECT_EQ(IsDeadEnd({.allowed = mask}, vocab_size), allows_none);
    for (const SamplingParams& params : {SamplingParams{.temperature = 0},
                                         {.min_p = 0.1f, .seed = random()},
                                         {.logit_bias = {{vocab_size / 2, 5}}}}) {
      EXPECT_EQ(sampler.Pick(logits, params, {.allowed = mask}),
                allows_none ? std::nullopt : sampler.Pick(logits, params, {.banned = banned}));
    }
  }
}

TEST(HostSamplerTest, AMaskThatAllowsOnlyBannedTokensGivesNoToken) {
  const uint32_t mask = 0b110;
  const std::vector<int32_t> banned = {1, 2};
  const SamplingPoint point{.banned = banned, .allowed = {&mask, 1}};
  EXPECT_EQ(HostSampler().Pick(kLogits, {}, point), std::nullopt);
  EXPECT_TRUE(IsDeadEnd(point, std::ssize(kLogits)));
}

TEST(HostSamplerTest, AMaskChangesNoLogprobAndHidesNoLogitThatIsNotFinite) {
  const uint32_t mask = 0b100;
  const SamplingParams params;
  const SampleRequest request{0, &params, {.allowed = {&mask, 1}}, /*num_logprobs=*/1};
  std::vector<float> logits = kLogits;
  SampleResult result;
  HostSampler().Sample({logits.data(), 1, 5, 5}, {&request, 1}, {&result, 1});
  ASSERT_EQ(result.token, 2);
  EXPECT_NEAR(result.logprobs->sampled.logprob, std::log(0.05), 1e-5);
  EXPECT_EQ(result.logprobs->top.at(0).token, 1);
  logits[0] = NAN;
  EXPECT_EQ(HostSampler().Pick(logits, params, request.point), std::nullopt);
}

TEST(HostSamplerTest, LogitsThatAreNotFiniteGiveNoToken) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (const int place : {0, 21, 39}) {
      std::vector<float> logits(40);
      logits[place] = bad;
      EXPECT_EQ(HostSampler().Pick(logits, {}, {}), std::nullopt);
    }
  }
}

TEST(HostSamplerTest, LogprobsAreTheLogSoftmaxWithTheLikeliestFirst) {
  const Logprobs logprobs = ComputeLogprobs(kLogits, /*sampled=*/2, /*num_top=*/3);
  EXPECT_NEAR(logprobs.sampled.logprob, std::log(0.05), 1e-5);
  ASSERT_EQ(logprobs.top.size(), 3);
  const std::pair<int32_t, double> expected[] = {{1, 0.4}, {3, 0.3}, {4, 0.15}};
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(logprobs.top[i].token, expected[i].first);
    EXPECT_NEAR(logprobs.top[i].logprob, std::log(expected[i].second), 1e-5);
  }
}

}  // namespace
}  // namespace kvrelay
