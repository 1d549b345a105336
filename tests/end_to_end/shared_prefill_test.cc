// One prompt on several workers. The tiny model is too quick to be worth sharing, so these tests
// dictate the plan. test_fleet_prefill.py leaves it to the workers.
#include <atomic>
#include <deque>

#include "common/net/grpc_setup.h"
#include "kvrelay/v1/prefill.grpc.pb.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::HasSubstr;

constexpr int kAllLayers = LayerRange::kPastLast;
constexpr int kCutStepTokens = 24;

// A prefill worker for each of `ends`, which is where its layers end, and a decode worker.
struct Pipeline {
  explicit Pipeline(const std::vector<int>& ends, Settings settings = {}, bool uploads = true) {
    std::vector<Address> addresses;
    for (size_t i = 0; i < ends.size(); ++i)
      addresses.push_back(prefill.emplace_back(settings).address());
    settings.remote_prefill_min = 1;
    settings.plan = [=](const PromptToPlan&, const WorkerOffer&,
                        std::span<const WorkerOffer> offers) {
      PromptPlan plan{.step_tokens = kCutStepTokens};
      for (int i = 0; i < std::ssize(ends) && offers.size() == ends.size(); ++i) {
        plan.stages.push_back({i, {i == 0 ? 0 : ends[i - 1], ends[i]}, uploads});
      }
      return plan;
    };
    decode.emplace(settings, addresses);
  }

  std::deque<PrefillWorker> prefill;
  std::optional<DecodeWorker> decode;
};

// Expects the logits of a worker that computes the request alone.
v1::Usage ExpectUnsplitBits(DecodeWorker& decode, const v1::GenerateRequest& request,
                            const Settings& like = {}) {
  DecodeWorker alone(like);
  alone.Generate(request);
  decode.TakeBits();
  const v1::Usage usage = decode.Generate(request).usage();
  EXPECT_TRUE(decode.TakeBits() == alone.TakeBits());
  return usage;
}

class CutTest : public ::testing::TestWithParam<std::vector<int>> {};

TEST_P(CutTest, ChangesNoBitWithOrWithoutAHistory) {
  for (const bool uploads : {true, false}) {
    Pipeline pipeline(GetParam(), {}, uploads);
    int num_prompts = 0;
    for (const int length : {2, 26, 50, 200}) {  // Each extends the one before.
      const v1::Usage usage = ExpectUnsplitBits(*pipeline.decode, Request(SomeTokens(length)));
      EXPECT_EQ(usage.fallback(), "");
      EXPECT_EQ(usage.cached_tokens() + usage.remote_tokens(), length - 1);
      EXPECT_THAT(pipeline.decode->Metrics(),
                  HasSubstr(Cat("\nkvrelay_shared_prefills_total ", ++num_prompts)));
    }
  }
}

TEST_P(CutTest, SurvivesABreakAtAnyMessage) {
  const v1::GenerateRequest request = Request(SomeTokens(60));
  const std::vector<Tokens> expected = Alone(request);
  for (int num_good = 0;; num_good += 2) {
    std::atomic<int> num_messages = 0;
    Pipeline pipeline(GetParam());
    pipeline.decode->set_tamper([&](v1::PrefillResponse&) {
      return num_messages++ == num_good ? absl::UnavailableError("it died") : absl::OkStatus();
    });
    ASSERT_EQ(TokensOf(pipeline.decode->Generate(request)), expected) << num_good;
    if (num_messages <= num_good) break;
  }
}

INSTANTIATE_TEST_SUITE_P(Ends, CutTest,
                         ::testing::Values(std::vector{1}, std::vector{1, 2},
                                           std::vector{2, kAllLayers}));

TEST(SharedPrefillTest, ChangesNoBitInOtherArchitecturesAndLayouts) {
  Tokens prompt = SomeTokens(50);
  for (Token& token : prompt) token %= 64;  // These models have small vocabularies.
  for (const char* name : {"gpt2", "gemma3_text", "phi", "granitemoe", "gpt_oss", "olmo2"}) {
    Settings settings = TestModel(name);
    settings.kv_layout = KvLayout::kContiguous;
    settings.kv_dtype = DType::kInt8;
    Pipeline pipeline({1}, settings);
    EXPECT_EQ(ExpectUnsplitBits(*pipeline.decode, Request(prompt), settings).remote_tokens(), 49)
        << name;
  }
}

TEST(SharedPrefillTest, EachWorkerComputesOnlyItsLayersAndBothAtOnce) {
  Gate second_step, local_layer;
  std::atomic<int> num_steps = 0;
  Pipeline pipeline({2});
  pipeline.prefill[0].model().OnLayer([&](int layer) {
    EXPECT_LT(layer, 2);
    if (layer == 0 && ++num_steps == 2) second_step.Pass();
  });
  pipeline.decode->model().OnLayer([&](int) { local_layer.Pass(); });
  auto response = GenerateAsync(pipeline.decode->client(), Request(SomeTokens(97), 1));
  EXPECT_TRUE(second_step.IsReached() && local_layer.IsReached());
  second_step.Open();
  local_layer.Open();
  ExpectRemote(response.get(), 96);
  EXPECT_EQ(pipeline.prefill[0].stats().totals.num_computed_tokens, 64);
  EXPECT_EQ(pipeline.decode->stats().totals.num_computed_tokens, 32 + 1);
}

TEST(SharedPrefillTest, AStageUsesItsWorkersCacheButAddsNothingToIt) {
  Pipeline pipeline({1, 2});
  for (PrefillWorker& prefill : pipeline.prefill) {
    DecodeWorker({}, {prefill.address()}).Generate(Request(SomeTokens(40)));
  }
  EXPECT_EQ(ExpectUnsplitBits(*pipeline.decode, Request(SomeTokens(100))).remote_tokens(), 99);
  for (PrefillWorker& prefill : pipeline.prefill) {
    EXPECT_TRUE(prefill.BecomesIdle());
    EXPECT_EQ(prefill.stats().totals.num_cached_tokens, 32);
    EXPECT_EQ(prefill.stats().pages.num_cached, 2);
  }
}

TEST(SharedPrefillTest, DamagedOrMisplacedResidualsAreRefused) {
  const auto expect_refusal = [](const char* cause, void (*harm)(v1::PrefillResiduals&)) {
    Pipeline pipeline({1});
    pipeline.decode->set_tamper([&](v1::PrefillResponse& message) {
      if (harm && message.has_residuals()) harm(*message.mutable_residuals());
      if (!harm && message.has_chunk()) message.mutable_heartbeat();
      return absl::OkStatus();
    });
    const v1::Usage usage = ExpectUnsplitBits(*pipeline.decode, Request(SomeTokens(100)));
    EXPECT_THAT(usage.fallback(), HasSubstr(cause));
    EXPECT_EQ(usage.remote_tokens(), 0);
  };
  expect_refusal("fail their checksum", [](auto& each) { each.mutable_values()->at(9) ^= 1; });
  expect_refusal("have the wrong size", [](auto& each) { each.mutable_values()->pop_back(); });
  expect_refusal("are out of place", [](auto& each) { each.set_layer(2); });
  expect_refusal("do not follow the KV", nullptr);
}

TEST(SharedPrefillTest, ManyPromptsBesideStreamsAndCancelsGetTheirOwnAnswers) {
  Pipeline pipeline({1, 2},
                    {.num_pages = 40,
                     .engine = {.budget = {.max_batch = 4, .token_gap = {.is_relative = true}}}});
  const DecodeWorker alone;
  std::vector<std::future<v1::GenerateResponse>> responses;
  const auto request_of = [](int i) { return Request(SomeTokens(10 + 7 * i, i % 3), 20); };
  for (int i = 0; i < 24; ++i) {
    const Abandonable cancelled(pipeline.decode->address().ToString(),
                                Request(SomeTokens(200, 100 + i)));
    responses.push_back(GenerateAsync(pipeline.decode->client(), request_of(i)));
    std::this_thread::sleep_for(std::chrono::milliseconds(i % 5));
  }
  for (int i = 0; i < 24; ++i)
    EXPECT_EQ(TokensOf(responses[i].get()), TokensOf(alone.Generate(request_of(i))));
  EXPECT_EQ(pipeline.decode->stats().totals.fallbacks.total(), 0);
}

TEST(SharedPrefillTest, APrefixIsPulledInSeveralStreamsAndTheRestComputedHere) {
  PrefillWorker holder;
  DecodeWorker({}, {holder.address()}).Generate(Request(SomeTokens(170)));
  const auto pull = [](const PromptToPlan&, const WorkerOffer&,
                       std::span<const WorkerOffer> offers) {
    return PromptPlan{.pull = {{0, offers[0].num_cached_tokens, /*num_streams=*/3}}};
  };
  DecodeWorker decode({.remote_prefill_min = 1, .plan = pull}, {holder.address()});
  const v1::Usage usage = ExpectUnsplitBits(decode, Request(SomeTokens(200)));
  EXPECT_EQ(usage.remote_tokens(), 160);
  EXPECT_EQ(usage.fallback(), "");
  EXPECT_EQ(holder.stats().totals.num_computed_tokens, 169);
  EXPECT_THAT(holder.Metrics(), HasSubstr("\nkvrelay_handoffs_total 4"));

  // The third stream may be whole, but the KV ends where the second broke.
  DecodeWorker unlucky({.remote_prefill_min = 1, .plan = pull}, {holder.address()});
  unlucky.set_tamper([](v1::PrefillResponse& message) {
    return message.chunk().first_position() == 64 ? absl::UnavailableError("it died")
                                                  : absl::OkStatus();
  });
  EXPECT_LE(ExpectUnsplitBits(unlucky, Request(SomeTokens(200))).remote_tokens(), 64);
}

TEST(SharedPrefillTest, AnImpossibleStageIsRefused) {
  const PrefillWorker prefill;
  v1::PrefillService::Stub stub(ConnectToWorker(prefill.address()));
  for (const auto& [first_layer, end_layer, first_position, cause] :
       {std::tuple(2, 2, 0, "are not among"),
        {-1, 2, 0, "are not among"},
        {0, 4, 0, "are not among"},
        {1, 3, 1, "must be offered the history"}}) {
    v1::PrefillRequest request;
    v1::PrefillOpen& open = *request.mutable_open();
    open.set_protocol_version(1);
    open.mutable_tokens()->Resize(4, 7);
    open.set_first_position(first_position);
    open.mutable_stage()->set_first_layer(first_layer);
    open.mutable_stage()->set_end_layer(end_layer);
    grpc::ClientContext context;
    const auto call = stub.Prefill(&context);
    call->Write(request);
    EXPECT_THAT(call->Finish().error_message(), HasSubstr(cause));
  }
}

}  // namespace
}  // namespace kvrelay::test
