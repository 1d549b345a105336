// Splitting the work changes no bit of any logit.
#include <algorithm>
#include <atomic>

#include "kvrelay/v1/prefill.pb.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

constexpr int kLengths[] = {1, 2, 15, 16, 17, 31, 32, 33, 100, 1000};
constexpr int kNumNew = 3;

using Bits = std::vector<std::vector<uint32_t>>;

// No two lengths share a prefix.
v1::GenerateRequest RequestOf(int length) { return Request(SomeTokens(length, length), kNumNew); }

// One worker, one thread, a cold cache, and the prompt in one piece.
Bits Unsplit(int length, const Settings& like = {}) {
  DecodeWorker alone({.model = like.model,
                      .tokenizer = like.tokenizer,
                      .weights = like.weights,
                      .kv_dtype = like.kv_dtype,
                      .engine = {.budget = {.prefill_chunk = 1024}}});
  ExpectRemote(alone.Generate(RequestOf(length)), 0);
  Bits bits = alone.TakeBits();
  EXPECT_EQ(bits.size(), kNumNew);
  return bits;
}

class WarmAndColdTest : public ::testing::TestWithParam<int> {};

TEST_P(WarmAndColdTest, SplitEqualsUnsplitWhicheverSideHasThePrefix) {
  const int length = GetParam();
  const Bits expected = Unsplit(length);
  const int num_whole = (length - 1) / 16 * 16;
  PrefillWorker prefill({.num_pages = 64});
  DecodeWorker first({}, {prefill.address()}), second({}, {prefill.address()});

  const auto check = [&](DecodeWorker& decode, bool prefill_is_warm, bool decode_is_warm) {
    SCOPED_TRACE(Cat("prefill warm: ", prefill_is_warm, ", decode warm: ", decode_is_warm));
    const int64_t num_hits = prefill.stats().totals.num_cached_tokens;
    const v1::GenerateResponse response = decode.Generate(RequestOf(length));
    EXPECT_TRUE(decode.TakeBits() == expected);
    EXPECT_EQ(response.usage().cached_tokens(), decode_is_warm ? num_whole : 0);
    ExpectRemote(response, length - 1 - response.usage().cached_tokens());
    const bool prefill_looks = prefill_is_warm && response.usage().remote_tokens() > 0;
    EXPECT_EQ(prefill.stats().totals.num_cached_tokens - num_hits, prefill_looks ? num_whole : 0);
  };
  check(first, false, false);
  check(second, true, false);
  check(first, true, true);
  second.Generate(RequestOf(64 * 16 + 1));  // fills the prefill worker's pool
  check(first, false, true);
  EXPECT_EQ(first.stats().totals.num_handoffs, 3);
  EXPECT_EQ(first.stats().totals.fallbacks.total(), 0);
}

INSTANTIATE_TEST_SUITE_P(Lengths, WarmAndColdTest, ::testing::ValuesIn(kLengths));

void ExpectExactAloneAndInABatch(const Settings& prefill, const Settings& decode) {
  Bits all_expected;
  {
    Pair pair(prefill, decode);
    for (const int length : kLengths) {
      const Bits expected = Unsplit(length, decode);
      ExpectRemote(pair.decode.Generate(RequestOf(length)), length - 1);
      EXPECT_TRUE(pair.decode.TakeBits() == expected) << length << " tokens";
      all_expected.insert(all_expected.end(), expected.begin(), expected.end());
    }
  }

  // Each side is held in its first step until the other requests have piled up behind it.
  Gate prefill_gate, decode_gate;
  std::atomic<int> num_queued = 0, num_delivered = 0;
  Pair pair(prefill, decode);
  pair.decode.set_tamper([&](v1::PrefillResponse& message) {
    num_queued += message.has_hello();
    num_delivered += message.has_end();
    return absl::OkStatus();
  });
  pair.prefill.model().OnLayer([&](int) { prefill_gate.Pass(); });
  std::vector<std::future<v1::GenerateResponse>> responses;
  for (size_t i = 1; i < std::size(kLengths); ++i) {
    responses.push_back(GenerateAsync(pair.decode.client(), RequestOf(kLengths[i])));
  }
  ASSERT_TRUE(Eventually([&] { return num_queued == std::ssize(responses); }));
  pair.decode.model().OnLayer([&](int) { decode_gate.Pass(); });
  responses.insert(responses.begin(), GenerateAsync(pair.decode.client(), RequestOf(kLengths[0])));
  ASSERT_TRUE(decode_gate.IsReached());
  prefill_gate.Open();
  ASSERT_TRUE(Eventually([&] { return num_delivered == std::ssize(responses); }));
  decode_gate.Open();
  for (size_t i = 0; i < responses.size(); ++i) ExpectRemote(responses[i].get(), kLengths[i] - 1);

  Bits batched = pair.decode.TakeBits();
  std::ranges::sort(batched);
  std::ranges::sort(all_expected);
  EXPECT_TRUE(batched == all_expected);
  EXPECT_GT(pair.decode.model().largest_batch(), 1);
}

TEST(ExactnessTest, HoldsForAnyChunkSizeAndThreadCount) {
  for (const auto [chunk, num_threads] : {std::array{1, 1}, {7, 3}, {16, 2}, {333, 5}}) {
    SCOPED_TRACE(Cat("chunks of ", chunk, " on ", num_threads, " threads"));
    const EngineOptions engine{.budget = {.prefill_chunk = chunk}};
    ExpectExactAloneAndInABatch({.num_threads = num_threads, .engine = engine},
                                {.num_threads = 6 - num_threads, .engine = engine});
  }
}

TEST(ExactnessTest, HoldsWhenThePageSizesDiffer) {
  for (const auto [prefill, decode] : {std::array{16, 32}, {32, 16}, {1, 24}, {128, 5}}) {
    SCOPED_TRACE(Cat("pages of ", prefill, " and of ", decode));
    ExpectExactAloneAndInABatch({.num_pages = 4096 / prefill, .page_size = prefill},
                                {.num_pages = 4096 / decode, .page_size = decode});
  }
}

TEST(ExactnessTest, HoldsForEveryWeightAndKvType) {
  // The weights' type decides only the products, and the cache's only attention and the wire.
  for (const auto& [weights, dtype] : {std::pair(WeightFormat::kAsStored, DType::kF32),
                                       {WeightFormat::kAsStored, DType::kBF16},
                                       {WeightFormat::kInt8, DType::kF16},
                                       {WeightFormat::kInt4, DType::kInt8}}) {
    SCOPED_TRACE(Cat(NameOf(weights), " weights and ", NameOf(dtype), " KV"));
    ExpectExactAloneAndInABatch({.weights = weights,
                                 .num_pages = 1024,
                                 .page_size = 5,
                                 .kv_dtype = dtype,
                                 .num_threads = 3,
                                 .engine = {.budget = {.prefill_chunk = 37}}},
                                {.weights = weights, .kv_dtype = dtype});
  }
}

TEST(ExactnessTest, HoldsWithASlidingWindow) {
  Settings prefill = TestModel("mistral");
  prefill.page_size = 48;
  prefill.engine.budget.prefill_chunk = 13;
  ExpectExactAloneAndInABatch(prefill, TestModel("mistral"));
}

TEST(ExactnessTest, HoldsWithExperts) {
  Settings prefill = TestModel("mixtral");
  prefill.num_threads = 3;
  prefill.engine.budget.prefill_chunk = 13;
  ExpectExactAloneAndInABatch(prefill, TestModel("mixtral"));
}

}  // namespace
}  // namespace kvrelay::test
