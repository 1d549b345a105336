// Hand-offs that are cancelled, slow or damaged, and the choice of where a prompt is computed.
#include <atomic>
#include <deque>

#include "kvrelay/v1/prefill.pb.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::HasSubstr;
using Message = v1::PrefillResponse;

constexpr int kLastLayer = 2;

bool IsChunk(const Message& message, int layer) {
  return message.has_chunk() && message.chunk().layer() == layer;
}

DecodeWorker::Tamper HoldAt(int layer, Gate& gate) {
  return [layer, &gate](Message& message) {
    if (IsChunk(message, layer)) gate.Pass();
    return absl::OkStatus();
  };
}

void ExpectFallback(DecodeWorker& decode, const v1::GenerateRequest& request, const char* cause,
                    int num_remote_tokens = 0) {
  const int64_t num_fallbacks = decode.stats().totals.fallbacks.total();
  const v1::GenerateResponse response = decode.Generate(request);
  EXPECT_EQ(TokensOf(response), Alone(request));
  EXPECT_THAT(response.usage().fallback(), HasSubstr(cause));
  EXPECT_EQ(response.usage().remote_tokens(), num_remote_tokens);
  EXPECT_THAT(decode.Metrics(), HasSubstr(Cat("\nkvrelay_fallbacks_total ", num_fallbacks + 1)));
}

TEST(HandoffTest, ALayerArrivesWhileTheNextIsStillToBeComputed) {
  Gate computing, receiving;
  Pair pair;
  pair.prefill.model().OnLayer([&](int) { computing.Pass(); });
  pair.decode.set_tamper(HoldAt(0, receiving));
  auto response = GenerateAsync(pair.decode.client(), Request(SomeTokens(40)));
  EXPECT_TRUE(receiving.IsReached());
  EXPECT_EQ(pair.prefill.stats().num_running, 1);
  receiving.Open();
  computing.Open();
  EXPECT_EQ(response.get().usage().kv_bytes_received(),
            39 * pair.decode.client().GetCacheStats()->page_bytes() / 16);
  EXPECT_THAT(pair.prefill.model().TakeLogits(), ::testing::IsEmpty());
}

TEST(HandoffTest, CancellingAtRandomStagesStrandsNoPage) {
  std::atomic<int> num_chunks = 0;
  Pair pair({.num_pages = 64, .engine = {.budget = {.prefill_chunk = 32}}});
  pair.decode.set_tamper([&](Message& message) {
    num_chunks += message.has_chunk();
    return absl::OkStatus();
  });
  std::mt19937 random(1);
  std::deque<Abandonable> open;
  for (int i = 0; i < 500; ++i) {
    open.emplace_back(pair.decode.address().ToString(),
                      Request(SomeTokens(100 + random() % 400, i), 20));
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 8000));
    for (size_t keep = random() % 6; open.size() > keep;) open.pop_front();
  }
  open.clear();
  EXPECT_TRUE(pair.decode.BecomesIdle());
  EXPECT_TRUE(pair.prefill.BecomesIdle());
  EXPECT_GT(num_chunks, 0);
  EXPECT_EQ(pair.decode.stats().totals.fallbacks.total(), 0);

  const v1::GenerateRequest whole_pool = Request(SomeTokens(1020, 999));
  const v1::GenerateResponse response = pair.decode.Generate(whole_pool);
  ExpectRemote(response, 1019);
  EXPECT_EQ(TokensOf(response), Alone(whole_pool));
}

TEST(HandoffTest, ACancelReachesThePrefillWorkerBeforeItFinishes) {
  Gate computing;
  Pair pair({.engine = {.budget = {.prefill_chunk = 16}}});
  pair.prefill.model().OnLayer([&](int) { computing.Pass(); });
  {
    const Abandonable call(pair.decode.address().ToString(), Request(SomeTokens(1000)));
    ASSERT_TRUE(computing.IsReached());
  }
  EXPECT_TRUE(pair.decode.BecomesIdle());
  EXPECT_TRUE(Eventually([&] {
    return pair.prefill.Metrics().find("\nkvrelay_handoff_failures_total 1") != std::string::npos;
  }));
  computing.Open();
  EXPECT_TRUE(pair.prefill.BecomesIdle());
  EXPECT_EQ(pair.prefill.stats().totals.num_computed_tokens, 16);
}

TEST(HandoffTest, ALateChunkOfACancelledRequestCannotLandInTheNextOne) {
  Gate late;
  Pair pair({}, {.num_pages = 4});
  pair.decode.set_tamper(HoldAt(kLastLayer, late));
  {
    const Abandonable first(pair.decode.address().ToString(), Request(SomeTokens(60, 1)));
    ASSERT_TRUE(late.IsReached());
  }
  ASSERT_TRUE(Eventually([&] { return pair.decode.stats().num_running == 0; }));
  pair.decode.set_tamper(nullptr);
  const v1::GenerateRequest second = Request(SomeTokens(60, 2));
  auto response = GenerateAsync(pair.decode.client(), second);
  ASSERT_TRUE(Eventually([&] { return pair.decode.stats().num_queued == 1; }));
  EXPECT_EQ(pair.decode.stats().pages.num_in_use, 4);
  late.Open();
  EXPECT_EQ(TokensOf(response.get()), Alone(second));
}

TEST(HandoffTest, ThePrefixThatDecodeHasStaysPinnedWhileTheRestArrives) {
  Gate arriving;
  Pair pair({}, {.num_pages = 16});
  pair.decode.Generate(Request(SomeTokens(100)));
  pair.decode.set_tamper(HoldAt(0, arriving));
  const v1::GenerateRequest request = Request(SomeTokens(110));
  auto pending = GenerateAsync(pair.decode.client(), request);
  ASSERT_TRUE(arriving.IsReached());
  pair.decode.set_tamper(nullptr);
  for (int i = 0; i < 4; ++i) pair.decode.Generate(Request(SomeTokens(100, 9 + i)));
  EXPECT_GT(pair.decode.stats().pages.num_evictions, 0);
  arriving.Open();
  const v1::GenerateResponse response = pending.get();
  ExpectRemote(response, 109 - 96);
  EXPECT_EQ(TokensOf(response), Alone(request));
}

TEST(HandoffTest, TwoHundredClientsThatGiveUpTogetherLeaveNothingBehind) {
  Gate stuck;
  Pair pair;
  pair.prefill.model().OnLayer([&](int) { stuck.Pass(); });
  {
    std::deque<Abandonable> calls;
    for (int i = 0; i < 200; ++i) {
      calls.emplace_back(pair.decode.address().ToString(), Request(SomeTokens(40, i)));
    }
    ASSERT_TRUE(Eventually([&] {
      const EngineStats stats = pair.decode.stats();
      return stats.num_running + stats.num_queued == 200;
    }));
  }
  EXPECT_TRUE(pair.decode.BecomesIdle());
  stuck.Open();
  EXPECT_TRUE(pair.prefill.BecomesIdle());
  ExpectRemote(pair.decode.Generate(Request(SomeTokens(40, 999))), 39);
}

TEST(HandoffTest, APromptOneTokenOverThePrefillWorkersLimitIsComputedByDecode) {
  Pair pair({.engine = {.max_context = 64}}, {});
  ExpectRemote(pair.decode.Generate(Request(SomeTokens(65, 1))), 64);
  ExpectFallback(pair.decode, Request(SomeTokens(66, 2)), "exceed the context limit of 64");
}

TEST(HandoffTest, WaitingInABusyPrefillWorkersQueueIsNoStall) {
  Pair pair({.engine = {.budget = {.max_batch = 1}}}, {.stall_seconds = 2});
  pair.prefill.model().OnLayer(
      [](int) { std::this_thread::sleep_for(std::chrono::milliseconds(40)); });
  std::vector<std::future<v1::GenerateResponse>> pending;
  for (int i = 0; i < 32; ++i) {
    pending.push_back(GenerateAsync(pair.decode.client(), Request(SomeTokens(20, i))));
  }
  double longest_queue_ms = 0;
  for (auto& future : pending) {
    const v1::GenerateResponse response = future.get();
    ExpectRemote(response, 19);
    longest_queue_ms = std::max(longest_queue_ms, response.timing().queue_ms());
  }
  EXPECT_GT(longest_queue_ms, 2000) << "no request outwaited the stall timeout";
}

TEST(HandoffTest, APrefillWorkerWhoseEngineHangsMeetsTheQueueDeadline) {
  Gate hung;
  Pair pair({}, {.stall_seconds = 2, .queue_seconds = 0.2});
  pair.prefill.model().OnLayer([&](int) { hung.Pass(); });
  ExpectFallback(pair.decode, Request(SomeTokens(40)), "--prefill-timeout");
  hung.Open();
}

TEST(HandoffTest, ABrokenHandOffKeepsAndPublishesOnlyWholePositions) {
  Pair pair({.engine = {.budget = {.prefill_chunk = 40}}});
  // The prefill worker ships each layer before it computes the next, so chunks end at 40 and 80.
  std::atomic<int> num_stored = 0, num_received = 0;
  std::atomic<bool> is_cut = false;
  pair.prefill.model().OnLayer([&](int) {
    ++num_stored;
    Eventually([&] { return is_cut || num_received >= num_stored; });
  });
  pair.decode.set_tamper([&](Message& message) {
    is_cut = IsChunk(message, kLastLayer) && message.chunk().first_position() == 40;
    num_received += message.has_chunk();
    return is_cut ? absl::UnavailableError("the link broke") : absl::OkStatus();
  });
  const v1::GenerateRequest request = Request(SomeTokens(100));
  ExpectFallback(pair.decode, request, "the link broke", /*num_remote_tokens=*/40);
  EXPECT_EQ(pair.decode.stats().totals.num_computed_tokens, 60 + 3);

  pair.decode.set_tamper(nullptr);
  const v1::GenerateResponse again = pair.decode.Generate(request);
  EXPECT_EQ(again.usage().cached_tokens(), 96);
  EXPECT_EQ(TokensOf(again), Alone(request));
  EXPECT_TRUE(pair.prefill.BecomesIdle());
}

TEST(HandoffTest, PagesOfATransferCancelledHalfwayAreNeverMatched) {
  Gate halfway;
  Pair pair;
  pair.decode.set_tamper([&](Message& message) {
    if (!IsChunk(message, 1)) return absl::OkStatus();
    halfway.Pass();
    return absl::CancelledError();
  });
  const v1::GenerateRequest request = Request(SomeTokens(100));
  {
    const Abandonable call(pair.decode.address().ToString(), request);
    ASSERT_TRUE(halfway.IsReached());
  }
  ASSERT_TRUE(Eventually([&] { return pair.decode.stats().num_running == 0; }));
  halfway.Open();
  pair.decode.set_tamper(nullptr);
  const v1::GenerateResponse again = pair.decode.Generate(request);
  ExpectRemote(again, 99);
  EXPECT_EQ(TokensOf(again), Alone(request));
}

TEST(HandoffTest, WhateverIsWrongWithAMessageEndsInAFallbackThatNamesIt) {
  struct Damage {
    Message::KindCase kind;
    std::function<void(Message&)> apply;
    const char* cause;
  };
  const Damage damages[] = {
      {Message::kChunk, [](Message& m) { (*m.mutable_chunk()->mutable_payload())[9] ^= 1; },
       "checksum"},
      {Message::kChunk, [](Message& m) { m.mutable_chunk()->set_layer(1); }, "checksum"},
      {Message::kChunk, [](Message& m) { m.mutable_chunk()->mutable_payload()->pop_back(); },
       "size"},
      {Message::kChunk, [](Message& m) { m.mutable_chunk()->set_layer(3); }, "out of place"},
      {Message::kChunk, [](Message& m) { m.mutable_chunk()->set_first_position(1); },
       "out of place"},
      {Message::kChunk, [](Message& m) { m.mutable_chunk()->set_num_tokens(1 << 30); },
       "out of place"},
      {Message::kChunk, [](Message& m) { m.mutable_chunk()->set_num_heads(1); }, "every head"},
      {Message::kChunk, [](Message& m) { m.mutable_end(); }, "`end` in place of `chunk`"},
      {Message::kHello, [](Message& m) { m.mutable_hello()->set_protocol_version(2); },
       "version 2"},
      {Message::kManifest, [](Message& m) { m.mutable_manifest()->set_head_dim(8); },
       "head_dim is 8"},
      {Message::kManifest, [](Message& m) { m.mutable_manifest()->set_dtype(v1::D_TYPE_BF16); },
       "dtype is bf16"},  // which has the size of the right one
      {Message::kManifest, [](Message& m) { m.mutable_manifest()->set_tokens(0, 0); },
       "other tokens"},
  };
  Pair pair;
  int seed = 0;
  for (const Damage& damage : damages) {
    pair.decode.set_tamper([&](Message& message) {
      if (message.kind_case() == damage.kind) damage.apply(message);
      return absl::OkStatus();
    });
    ExpectFallback(pair.decode, Request(SomeTokens(40, ++seed)), damage.cause);
  }
}

TEST(HandoffTest, AnEmptyTransferStillEnds) {
  std::atomic<int> num_ends = 0;
  Pair pair;
  pair.decode.set_tamper([&](Message& message) {
    EXPECT_FALSE(message.has_chunk());
    num_ends += message.has_end();
    return absl::OkStatus();
  });
  ExpectRemote(pair.decode.Generate(Request({7})), 0);
  EXPECT_EQ(num_ends, 1);
}

TEST(HandoffTest, ShortPromptsStayOnTheDecodeWorker) {
  Pair pair({.remote_prefill_min = 32});
  ExpectRemote(pair.decode.Generate(Request(SomeTokens(32, 1))), 0);
  ExpectRemote(pair.decode.Generate(Request(SomeTokens(33, 2))), 32);
  EXPECT_EQ(pair.decode.stats().totals.num_handoffs, 1);
}

TEST(HandoffTest, APrefillWorkerThatStartsAfterDecodeServesTheFirstRequest) {
  const Address address = PrefillWorker().address();
  DecodeWorker decode({}, {address});
  const PrefillWorker late({.port = address.port});
  ExpectRemote(decode.Generate(Request(SomeTokens(20))), 19);
}

TEST(HandoffTest, APrefillWorkerThatRefusesIsSetAsideWhileThereIsAnother) {
  PrefillWorker refusing({.weights = WeightFormat::kInt8}), good;
  DecodeWorker decode({}, {refusing.address(), good.address()});
  for (int i = 0; i < 40; ++i) ExpectRemote(decode.Generate(Request(SomeTokens(20, i))), 19);
  // It would get half of them, and gets one after each probe.
  EXPECT_THAT(decode.Metrics(),
              ::testing::ContainsRegex("\nkvrelay_handoff_retries_total [1-7]\n"));
}

TEST(HandoffTest, AnAddressThatIsNoPrefillWorkerIsNamedAsSuch) {
  const DecodeWorker other;
  DecodeWorker decode({}, {other.address()});
  ExpectFallback(decode, Request(SomeTokens(20)), "no prefill worker; check --prefill");
}

TEST(HandoffTest, APrefillWorkerThatIsDownIsPassedOver) {
  const Address gone = PrefillWorker().address();
  PrefillWorker live;
  DecodeWorker decode({}, {gone, live.address()});
  int seed = 0;
  const auto is_remote = [&] {
    return decode.Generate(Request(SomeTokens(20, ++seed))).usage().remote_tokens() == 19;
  };
  ASSERT_TRUE(Eventually(is_remote));
  for (int i = 0; i < 5; ++i) EXPECT_TRUE(is_remote());
}

}  // namespace
}  // namespace kvrelay::test
