#include "tests/common/grammar/fixture.h"

namespace kvrelay::test {
namespace {

using GrammarCompilerTest = GrammarFixture;

// Each arm multiplies the combinations that the translation goes through.
Constraint EndlessSchema(int variant = 0) {
  std::string arms = "true";
  for (int i = 0; i < 40; ++i) {
    arms += R"(,{"anyOf":[{"type":"null"},{"type":"null"}]})";
  }
  return {Constraint::Kind::kJsonSchema, Cat(R"({"title":)", variant, R"(,"allOf":[)", arms, "]}")};
}

TEST_F(GrammarCompilerTest, CompilesOnceForEachTenant) {
  auto first = Start({kRegex, "a+"});
  auto second = Start({kRegex, "a+"});
  const auto grammar = first.get().value();
  EXPECT_EQ(second.get().value(), grammar);
  EXPECT_EQ(Compile({kRegex, "a+"}).value(), grammar);
  EXPECT_NE(Start({kRegex, "a+"}, 7).get().value(), grammar);
  EXPECT_EQ(compiler->stats().num_compiled, 2);
}

TEST_F(GrammarCompilerTest, DoesNotCompileForCallersThatHaveLeft) {
  std::stop_source source;
  source.request_stop();
  std::promise<absl::Status> outcome;
  compiler->Compile(
      {kRegex, "a+"}, kNoTenant, [&](const Result& result) { outcome.set_value(result.status()); },
      source.get_token());
  EXPECT_TRUE(absl::IsCancelled(outcome.get_future().get()));
  EXPECT_EQ(compiler->stats().num_compiled, 0);
}

TEST_F(GrammarCompilerTest, ACallerThatLeavesDoesNotWaitForTheCompilation) {
  std::stop_source source;
  absl::Status outcome;
  compiler->Compile(
      EndlessSchema(), kNoTenant, [&](const Result& result) { outcome = result.status(); },
      source.get_token());
  source.request_stop();
  EXPECT_TRUE(absl::IsCancelled(outcome));
}

TEST_F(GrammarCompilerTest, TheCacheDropsTheLeastRecentlyUsed) {
  ASSERT_OK(Compile({kRegex, "a"}));
  SetLimits({.max_cache_bytes = compiler->stats().cache_bytes * 5 / 2});
  for (const char* pattern : {"a", "b", "a", "c", "a"}) ASSERT_OK(Compile({kRegex, pattern}));
  EXPECT_EQ(compiler->stats().num_compiled, 3);
  ASSERT_OK(Compile({kRegex, "b"}));
  EXPECT_EQ(compiler->stats().num_compiled, 4);
}

// Only the prefix leads to the ambiguous rule, so the trial on a random text does not find it.
// There, each token costs more than the one before, on any machine.
TEST_F(GrammarCompilerTest, AGrammarThatIsSlowOnlyOnSomeTextsFailsOnThose) {
  const Result grammar = Compile({kGrammar, R"(root ::= [A-Z]+ | "sesame" pair
                                               pair ::= pair pair | pair pair pair | "a")"});
  ASSERT_OK(grammar);
  const auto matcher = (*grammar)->NewMatcher();
  for (const Token token : Spell("sesame")) ASSERT_TRUE(matcher->Accept(token));
  EXPECT_OK(matcher->CheckCost());
  const Token a = Spell("a")[0];
  for (int i = 0; i < 20'000 && matcher->CheckCost().ok(); ++i) ASSERT_TRUE(matcher->Accept(a));
  EXPECT_THAT(matcher->CheckCost(), FailsWith("limit of 10 ms"));
}

TEST_F(GrammarCompilerTest, RefusalsStateTheLimit) {
  const auto refused = [](const char* text) {
    return StatusIs(absl::StatusCode::kInvalidArgument, text);
  };
  EXPECT_THAT(Compile({kRegex, std::string(1'100'000, 'a')}), refused("limit is 1048576"));
  EXPECT_THAT(Compile({kRegex, "a{1000000}"}), refused("4096 states"));
  EXPECT_THAT(Compile({kRegex, "[ab]*a[ab]{30}"}), refused("4096 states"));
  EXPECT_THAT(Compile({kRegex, std::string(9999, '(')}), refused("64 levels"));
  EXPECT_THAT(Compile({kGrammar, "root ::= " + std::string(99999, '(')}), refused(""));
  SetLimits({.max_compiled_bytes = 100});
  EXPECT_THAT(Compile({kRegex, "a"}), refused("limit of 100 bytes"));
  SetLimits({.max_cpu_seconds = 1});
  EXPECT_THAT(Compile(EndlessSchema()), refused("limit of 1 s"));
}

#ifndef __SANITIZE_ADDRESS__
TEST_F(GrammarCompilerTest, MemoryIsLimited) {
  SetLimits({.max_memory_bytes = 32 << 20});
  EXPECT_THAT(Compile(EndlessSchema()), FailsWith("limit of 32 MiB"));
}
#endif

TEST_F(GrammarCompilerTest, HundredsOfPropertiesMakeASmallGrammar) {
  std::string properties = R"("p":{})";
  for (int i = 1; i < 300; ++i) properties += Cat(",\"p", i, "\":{}");
  SetLimits({.max_compiled_bytes = 4 << 20});
  ExpectTexts({kJsonSchema, Cat(R"({"type":"object","properties":{)", properties, "}}")},
              {R"({"p7":1,"p299":2})"}, {R"({"p300":1})"});
}

TEST_F(GrammarCompilerTest, HugeCountsOfItemsNeedNoHugeGrammar) {
  ExpectTexts({kJsonSchema, R"({"type":"array","items":{"type":"null"},"maxItems":100000000})"},
              {"[null,null,null]"}, {"[1]"});
}

TEST_F(GrammarCompilerTest, OneTenantsSlowGrammarsBlockNeitherOthersNorTheCacheNorTheEnd) {
  SetLimits({.max_cpu_seconds = 600, .max_running = 2, .max_waiting = 4});
  ASSERT_OK(Compile({kRegex, "a"}));
  auto running = Start(EndlessSchema(1));
  auto waiting = Start(EndlessSchema(2));
  EXPECT_THAT(Compile({kRegex, "b"}), StatusIs(absl::StatusCode::kResourceExhausted, "limit is 4"));
  EXPECT_OK(Compile({kRegex, "a"}));
  EXPECT_OK(Start({kRegex, "b"}, 7).get());
  compiler.reset();
  EXPECT_THAT(running.get(), FailsWith("stopping"));
  EXPECT_THAT(waiting.get(), FailsWith("stopping"));
}

}  // namespace
}  // namespace kvrelay::test
