// Hand-offs between workers that differ: in a type, which is converted, or in the model.
#include <gmock/gmock.h>

#include "tests/end_to_end/workers.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

// 3 layers of 2 heads of 32, keys and values, in 16 bits.
constexpr int kBytesPerToken = 3 * 2 * 32 * 2 * 2;
// A head of 32 takes 36 bytes in place of 64.
constexpr int kInt8BytesPerToken = kBytesPerToken / 64 * 36;

float FirstLogprob(const v1::GenerateResponse& response) {
  return response.choices(0).logprobs(0).sampled().logprob();
}

// Asks twice: KV that was converted must be fetched again, and not found in the prefix cache.
void ExpectConverted(Pair&& pair, int bytes_per_token, double tolerance) {
  const v1::GenerateRequest request = Request(SomeTokens(100), 1, "logprobs: 0");
  const float expected = FirstLogprob(DecodeWorker({.kv_dtype = DType::kF32}).Generate(request));
  for (int repeat = 0; repeat < 2; ++repeat) {
    const v1::GenerateResponse response = pair.decode.Generate(request);
    ExpectRemote(response, 99);
    EXPECT_EQ(response.usage().kv_bytes_received(), 99 * bytes_per_token);
    EXPECT_NEAR(FirstLogprob(response), expected, tolerance);
  }
}

TEST(MismatchTest, AnotherKvTypeIsConvertedAndKeptOutOfThePrefixCache) {
  for (const DType from : {DType::kF16, DType::kBF16, DType::kF32}) {
    for (const DType to : {DType::kF16, DType::kBF16, DType::kF32}) {
      if (from == to) continue;
      ExpectConverted(Pair({.page_size = 32, .kv_dtype = from}, {.kv_dtype = to}), kBytesPerToken,
                      0.03);
    }
  }
}

TEST(MismatchTest, ASmallerWireTypeHalvesTheBytesAndIsKeptOutOfThePrefixCache) {
  for (const DType wire_dtype : {DType::kF16, DType::kBF16}) {
    ExpectConverted(Pair({.kv_dtype = DType::kF32, .wire_dtype = wire_dtype}), kBytesPerToken,
                    0.03);
  }
}

TEST(MismatchTest, Int8OnTheWireBetweenTwoF16CachesIsKeptOutOfThePrefixCache) {
  ExpectConverted(Pair({.wire_dtype = DType::kInt8}), kInt8BytesPerToken, 0.1);
}

TEST(MismatchTest, KvTravelsAsInt8IfEitherWorkerHoldsIt) {
  const Settings f16{.kv_dtype = DType::kF16}, int8{.kv_dtype = DType::kInt8};
  ExpectConverted(Pair(f16, int8), kInt8BytesPerToken, 0.1);
  ExpectConverted(Pair(int8, f16), kInt8BytesPerToken, 0.1);
}

TEST(MismatchTest, NoPrecisionIsLostOnTheWireUnlessThatIsAskedForAndSavesBytes) {
  const v1::GenerateRequest request = Request(SomeTokens(100), 1, "logprobs: 0");
  for (const Settings& settings :
       {Settings{.kv_dtype = DType::kF32}, Settings{.wire_dtype = DType::kBF16}}) {
    Pair pair(settings);
    const v1::GenerateResponse response = pair.decode.Generate(request);
    ExpectRemote(response, 99);
    EXPECT_EQ(FirstLogprob(response), FirstLogprob(DecodeWorker(settings).Generate(request)));
    EXPECT_EQ(pair.decode.Generate(request).usage().cached_tokens(), 96);
  }
}

void ExpectRefusal(const CheckpointCopy& other, const std::string& field, const std::string& same) {
  Pair pair({.model = other.path()}, TestModel("llama"));
  const v1::GenerateRequest request = Request(SomeTokens(40));
  const v1::GenerateResponse response = pair.decode.Generate(request);
  EXPECT_THAT(response.usage().fallback(),
              AllOf(HasSubstr("differ in " + field), Not(HasSubstr(same + " ("))));
  EXPECT_EQ(response.usage().kv_bytes_received(), 0);
  EXPECT_EQ(pair.prefill.stats().totals.num_prompt_tokens, 0);
  EXPECT_EQ(TokensOf(response), Alone(request, TestModel("llama")));
}

TEST(MismatchTest, WeightsThatDifferInOneBitAreRefusedBeforeAnyKvMoves) {
  const CheckpointCopy other("llama");
  std::string bytes;
  other.EditTensors([&](Tensors& tensors) {
    Tensor& tensor = tensors.at("model.layers.0.mlp.up_proj.weight");
    bytes = tensor.bytes;
    bytes[0] ^= 1;
    tensor.bytes = bytes;
  });
  ExpectRefusal(other, "weights", "rope");
}

TEST(MismatchTest, OtherRopeSettingsAreRefusedBeforeAnyKvMoves) {
  const CheckpointCopy other("llama");
  other.SetConfig(R"({"rope_theta": 50001})");
  ExpectRefusal(other, "rope", "weights");
}

}  // namespace
}  // namespace kvrelay::test
