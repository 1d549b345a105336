#include "decode_service/serving/output_stream.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "tests/common/engine/rig.h"
#include "tests/support/files.h"

namespace kvrelay::test {
namespace {

const Tokenizer& ByteLevelTokenizer() {
  static const std::unique_ptr<Tokenizer> tokenizer =
      Tokenizer::Load(DataPath("tokenizers/byte_level")).value();
  return *tokenizer;
}

std::string TextOf(std::span<const Token> tokens) {
  return ByteLevelTokenizer().Decode(tokens, /*skip_special_tokens=*/true);
}

struct Received {
  std::vector<Token> tokens;
  std::string text;
  FinishReason finish_reason = FinishReason::kNone;
  GenerationUpdate last;
  int num_sampled = 0;  // By the engine, including the tokens that it took back.
};

// Runs a generation whose stream hears nothing until the engine can go no further without it. If
// `closes_engine`, the engine aborts the generation at that point.
Received RunWithLateStream(Rig& rig, const Generation& generation, bool closes_engine = false) {
  Received received;
  OutputStream stream(rig.engine, ByteLevelTokenizer(), generation, [&](GenerationUpdate update) {
    for (const ChoiceStep& step : update.steps) {
      received.tokens.push_back(step.token);
      received.text += step.text;
      received.finish_reason = step.finish_reason;
    }
    EXPECT_EQ(update.usage.num_completion_tokens, std::ssize(received.tokens));
    received.last = std::move(update);
  });
  std::vector<RequestUpdate> unheard;
  const auto hold = [&](const RequestUpdate& update) { unheard.push_back(update); };
  EXPECT_TRUE(rig.engine.Submit(generation.request, hold).ok());
  if (closes_engine) {
    rig.Drain();
    rig.engine.Close();
  }
  for (rig.Drain(); !unheard.empty(); rig.Drain()) {
    for (RequestUpdate& update : std::exchange(unheard, {})) {
      received.num_sampled += std::ssize(update.tokens);
      stream.Add(std::move(update));
    }
  }
  return received;
}

TEST(OutputStreamTest, AStopStringThatIsFoundLateEndsTheChoiceWhereItOccurs) {
  constexpr int kMaxTokens = 40;
  const std::vector<Token> prompt = SomeTokens(6);
  const std::vector<Token> whole = ChainModel::Continue(prompt, kMaxTokens);
  int num_stops_tried = 0;
  int num_taken_back = 0;
  for (int length = 1; length <= kMaxTokens; ++length) {
    // The stop string is the text of the token at `length`, if that has not occurred before.
    const std::vector<Token> expected(whole.begin(), whole.begin() + length);
    const std::string stop = TextOf({&expected.back(), 1});
    const std::string before = TextOf(std::span(expected).first(length - 1));
    if (stop.empty() || (stop[0] & 0x80) != 0 || (before + stop).find(stop) < before.size()) {
      continue;
    }
    ++num_stops_tried;
    Generation generation{.request = Generating(prompt, kMaxTokens), .stop_strings = {stop}};
    generation.request.keep = Keep::kSnapshot;
    generation.task().needs_confirmation = true;

    Rig rig(/*num_pages=*/32);
    const Received received = RunWithLateStream(rig, generation);
    EXPECT_EQ(received.tokens, expected);
    EXPECT_EQ(received.text, before);
    EXPECT_EQ(received.finish_reason, FinishReason::kStop);
    ASSERT_TRUE(received.last.kept);
    EXPECT_EQ(received.last.kept->snapshot.size(), std::ssize(prompt) + length);
    num_taken_back += received.num_sampled - length;
  }
  EXPECT_GE(num_stops_tried, 5);
  EXPECT_GT(num_taken_back, 0);
}

TEST(OutputStreamTest, AFailurePastTheStopStringFailsOnlyAGenerationThatKeepsKv) {
  constexpr int kMaxTokens = 40;
  const std::vector<Token> prompt = SomeTokens(6);
  const std::string whole = TextOf(ChainModel::Continue(prompt, kMaxTokens));
  const auto ascii = std::ranges::find_if(whole, [](char byte) { return (byte & 0x80) == 0; });
  ASSERT_NE(ascii, whole.end());
  Generation generation{.request = Generating(prompt, kMaxTokens),
                        .stop_strings = {std::string(1, *ascii)}};
  generation.task().needs_confirmation = true;

  for (const Keep keep : {Keep::kNothing, Keep::kSnapshot}) {
    generation.request.keep = keep;
    Rig rig(/*num_pages=*/32);
    const Received received = RunWithLateStream(rig, generation, /*closes_engine=*/true);
    EXPECT_EQ(received.finish_reason, FinishReason::kStop);
    ASSERT_TRUE(received.last.outcome);
    EXPECT_EQ(received.last.outcome->ok(), keep == Keep::kNothing);
  }
}

// The stream takes any difference between the two verdicts for a stop string.
TEST(ChoiceWriterTest, WithoutStopStringsItEndsAChoiceWhereTheEngineDoes) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto some_token = [&] { return 70 + below(5); };
  for (int round = 0; round < 500; ++round) {
    StopRules stop{.max_tokens = 8 + below(8), .min_tokens = below(8)};
    if (below(2) == 0) stop.tokens = {some_token()};
    stop.sequences.resize(below(3));
    for (std::vector<Token>& sequence : stop.sequences) {
      std::generate_n(std::back_inserter(sequence), 1 + below(3), some_token);
    }
    ChoiceWriter writer(ByteLevelTokenizer(), stop, {}, /*skip_special_tokens=*/true);
    std::vector<Token> output;
    std::string text;
    for (FinishReason reason = FinishReason::kNone; reason == FinishReason::kNone;) {
      output.push_back(some_token());
      reason = writer.Append(output.back(), text);
      ASSERT_EQ(reason, stop.Check(output)) << "round " << round;
    }
  }
}

}  // namespace
}  // namespace kvrelay::test
