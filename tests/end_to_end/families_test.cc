// Models that keep more than plain pages: hybrids, and those with a sliding window. However their
// KV is split, shared, dropped or moved, the answers have the bits of one worker's single pass.
#include <gmock/gmock.h>

#include "kvrelay/v1/prefill.pb.h"
#include "tests/end_to_end/sessions.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::HasSubstr;

// Tokens that every tiny model has. They repeat a little, so that look-up finds drafts.
Tokens Text(int length, int seed = 0) {
  Tokens tokens = SomeTokens(length, seed);
  for (int i = 0; i < length; ++i) tokens[i] = i % 13 >= 7 ? tokens[i % 13 - 7] : tokens[i] % 67;
  return tokens;
}

v1::GenerateRequest Sampled(const Tokens& prompt, int max_tokens = 6, int n = 1) {
  return Request(prompt, max_tokens,
                 Cat("n: ", n, " logprobs: 2 sampling { temperature: 0.3 seed: 5 }"));
}

// Has the bits of the logprobs.
std::string LogprobsOf(const v1::GenerateResponse& response) {
  std::string text;
  for (const v1::Choice& choice : response.choices()) {
    for (const auto& logprobs : choice.logprobs()) text += logprobs.ShortDebugString();
  }
  return text;
}

class FamilyTest : public ::testing::TestWithParam<const char*> {
 protected:
  static Settings With(int page_size = 16, int prefill_chunk = 256, int num_tokens = 8192) {
    Settings settings = TestModel(GetParam());
    settings.page_size = page_size;
    settings.num_pages = num_tokens / page_size;
    settings.engine.budget.prefill_chunk = prefill_chunk;
    settings.engine.max_drafts = 0;
    return settings;
  }

  // From a cold worker that runs the prompt in one piece.
  static std::string Unsplit(const v1::GenerateRequest& request) {
    return LogprobsOf(
        DecodeWorker(With(/*page_size=*/1024, /*prefill_chunk=*/1024)).Generate(request));
  }

  // Takes a turn, and expects the answer to all of the session's tokens as one prompt.
  static v1::Usage ExpectExactTurn(const TestSession& session, const Tokens& prompt) {
    const std::string expected = Unsplit(Sampled(Join(session.tokens(), prompt)));
    const v1::GenerateResponse response = session.Generate(Sampled(prompt));
    EXPECT_EQ(LogprobsOf(response), expected);
    EXPECT_EQ(response.usage().fallback(), "");
    return response.usage();
  }
};

TEST_P(FamilyTest, SplitEqualsUnsplitForAnyChunkPageSizeAndLayout) {
  Settings contiguous = With(32, 100);
  contiguous.kv_layout = KvLayout::kContiguous;
  contiguous.num_threads = 3;
  for (const auto& [prefill, decode] : {std::pair(With(16, 1), With(5, 7)),
                                        {With(1, 37), contiguous},
                                        {contiguous, With(16, 256)}}) {
    const Pair pair(prefill, decode);
    for (const int length : {2, 33, 48, 300}) {
      const v1::GenerateRequest request = Sampled(Text(length, length));
      const v1::GenerateResponse response = pair.decode.Generate(request);
      EXPECT_EQ(LogprobsOf(response), Unsplit(request)) << length;
      EXPECT_GE(response.usage().remote_tokens(), std::max(1, length - 40));
      EXPECT_EQ(response.usage().fallback(), "");
    }
  }
}

TEST_P(FamilyTest, PrefixHitsOnEitherSideChangeNoBit) {
  const PrefillWorker prefill(With(8));
  const DecodeWorker first(With(), {prefill.address()}), second(With(), {prefill.address()});
  const auto count_hits = [](const DecodeWorker& decode, const Tokens& prompt) {
    const v1::GenerateResponse response = decode.Generate(Sampled(prompt));
    EXPECT_EQ(LogprobsOf(response), Unsplit(Sampled(prompt)));
    EXPECT_EQ(response.usage().fallback(), "");
    return response.usage().cached_tokens();
  };
  const Tokens system = Text(204);
  EXPECT_EQ(count_hits(first, system), 0);
  EXPECT_EQ(count_hits(first, system), 192);
  EXPECT_EQ(count_hits(first, Join(system, Text(90, 1))), 192);
  const int64_t num_computed = prefill.stats().totals.num_computed_tokens;
  EXPECT_EQ(count_hits(second, Join(system, Text(70, 2))), 0);
  EXPECT_LE(prefill.stats().totals.num_computed_tokens - num_computed, 70 + 12);
  count_hits(second, Text(100));
}

TEST_P(FamilyTest, ABatchWithDraftsAndPreemptionChangesNoBit) {
  Settings crowded = With(8, 20, /*num_tokens=*/400);
  crowded.num_pages +=
      6 * DecodeWorker(crowded).model().info().Geometry(8, crowded.kv_dtype).PagesPerState();
  crowded.engine.max_drafts = 4;
  crowded.engine.ignores_draft_costs = true;
  Pair pair(With(), crowded);
  const auto request = [](int i) { return Sampled(Text(40 + 19 * i), 120, /*n=*/3); };
  std::vector<std::future<v1::GenerateResponse>> responses(5);
  for (int i = 0; i < 5; ++i) responses[i] = GenerateAsync(pair.decode.client(), request(i));
  for (int i = 0; i < 5; ++i) EXPECT_EQ(LogprobsOf(responses[i].get()), Unsplit(request(i)));
  const EngineStats stats = pair.decode.stats();
  EXPECT_GT(pair.decode.model().largest_batch(), 1);
  EXPECT_GT(stats.num_preemptions, 0);
  EXPECT_GT(stats.totals.num_accepted_tokens, 0);
  EXPECT_LT(stats.totals.num_accepted_tokens, stats.totals.num_draft_tokens);
}

TEST_P(FamilyTest, AResumedStreamGoesOnWithTheSameBits) {
  v1::GenerateRequest request = Sampled(Text(90), 70);
  v1::GenerateResponse rest = DecodeWorker(With()).Generate(request);
  const Tokens output = TokensOf(rest)[0];
  request.add_resume()->mutable_token_ids()->Add(output.begin(), output.begin() + 50);
  rest.mutable_choices(0)->mutable_logprobs()->DeleteSubrange(0, 50);
  EXPECT_EQ(LogprobsOf(Pair(With(16, 9)).decode.Generate(request)), LogprobsOf(rest));
}

TEST_P(FamilyTest, AHandOffThatBreaksNearItsEndChangesNoBit) {
  Pair pair(With(16, 64));
  const TestSession session(pair.decode.client());
  session.Append(Text(50));
  pair.decode.set_tamper([](v1::PrefillResponse& message) {
    const v1::KvChunk& chunk = message.chunk();
    return chunk.first_position() + chunk.num_tokens() > 230 ? absl::UnavailableError("cut")
                                                             : absl::OkStatus();
  });
  const v1::GenerateResponse response = session.Generate(Sampled(Text(200, 1)));
  EXPECT_THAT(response.usage().fallback(), HasSubstr("cut"));
  EXPECT_EQ(LogprobsOf(response), Unsplit(Sampled(Join(Text(50), Text(200, 1)))));
}

TEST_P(FamilyTest, ASessionsTurnsForksAndPopsHaveTheBitsOfTheWholePrompt) {
  const Pair pair(With(32), With(8));
  const TestSession session(pair.decode.client());
  ExpectExactTurn(session, Text(100));
  EXPECT_EQ(ExpectExactTurn(session, Text(3, 1)).cached_tokens(), 106);
  const v1::Usage long_turn = ExpectExactTurn(session, Text(150, 2));
  EXPECT_EQ(long_turn.cached_tokens(), 115);
  EXPECT_GT(long_turn.kv_bytes_uploaded(), 0);

  const TestSession twin = session.Fork(), early = session.Fork("length: 45");
  EXPECT_EQ(ExpectExactTurn(twin, Text(5, 3)).cached_tokens(), 271);
  ExpectExactTurn(early, Text(5, 3));
  ASSERT_OK(session.Edit("pop: 4"));
  EXPECT_GT(ExpectExactTurn(session, Text(5, 4)).cached_tokens(), 240);
  ExpectExactTurn(session, {});
}

TEST_P(FamilyTest, AnExportedSessionGoesOnElsewhereWithTheSameBits) {
  const Pair here(With()), there(With(5));
  const TestSession session(here.decode.client());
  session.Generate(Sampled(Text(200)));
  const TempDir folder;
  ASSERT_OK(session.Export(folder / "state"));
  const TestSession copy = Import(there.decode.client(), folder / "state");
  EXPECT_EQ(ExpectExactTurn(copy, Text(80, 1)).cached_tokens(), 206);
  ASSERT_OK(copy.Edit("truncate: 70"));
  ExpectExactTurn(copy, Text(5, 1));
}

INSTANTIATE_TEST_SUITE_P(, FamilyTest,
                         ::testing::Values("qwen3_5_text", "qwen3_5_moe_text", "gemma4",
                                           "gemma4_text", "gemma3_text", "gpt_oss", "mistral"),
                         [](const auto& test) { return test.param; });

TEST(HybridFamilyTest, AnEditThatTakesTokensOutIsRefusedWithTheReason) {
  const DecodeWorker worker(TestModel("qwen3_5_text"));
  const TestSession session(worker.client());
  session.Append(Text(40));
  for (const char* edit :
       {"remove { start: 3 stop: 9 }", "window { sink: 1 recent: 2 frame_tokens: 4 }"}) {
    EXPECT_THAT(session.Edit(edit), FailsWith("has recurrent layers"));
  }
  EXPECT_EQ(session.tokens(), Text(40));
}

TEST(Gemma4FamilyTest, EmbeddingsAreRefusedIfTheLayersLookUpTokenIds) {
  DecodeWorker worker(TestModel("gemma4_text"));
  v1::GenerateRequest request = ParseRequest("parts { parts { token_ids { ids: 5 } } }");
  v1::Embeddings& embeddings = *request.mutable_parts()->add_parts()->mutable_embeddings();
  embeddings.set_hidden_size(worker.model().info().hidden_size);
  embeddings.mutable_values()->Resize(embeddings.hidden_size(), 0.5F);
  EXPECT_THAT(worker.client().Generate(request), FailsWith("looks up the token's id"));
}

TEST(WindowedFamilyTest, AnEditBringsBackThePagesBehindTheWindow) {
  // A session that fits one page has never lost any KV.
  const auto answer_after_edit = [](const DecodeWorker& worker) {
    const TestSession session(worker.client());
    session.Append(Text(200));
    EXPECT_OK(session.Edit("remove { start: 50 stop: 197 }"));
    return LogprobsOf(session.Generate(Sampled(Text(3, 1))));
  };
  for (const char* name : {"gemma4_text", "mistral"}) {
    Settings one_page = TestModel(name);
    one_page.page_size = 256;
    EXPECT_EQ(answer_after_edit(Pair(TestModel(name)).decode),
              answer_after_edit(DecodeWorker(one_page)));
  }
}

TEST(WindowedFamilyTest, OnlyTheWindowsAndTheGlobalLayersAreShippedAndKept) {
  Pair pair(TestModel("gpt_oss"));
  const ModelInfo& model = pair.decode.model().info();
  ASSERT_EQ(model.sliding_window.size, 12);
  const int64_t slot_bytes = 2 * model.num_kv_heads * model.head_dim * 2;
  const int num_layers_of_a_kind = model.num_layers / 2;

  const TestSession session(pair.decode.client());
  const v1::Usage usage = session.Generate(Sampled(Text(1605), 3)).usage();
  // The window and a margin of 24 slots start in the page from 1568 on.
  EXPECT_EQ(usage.kv_bytes_received(), (1604 + 36) * slot_bytes * num_layers_of_a_kind);
  // 1608 tokens take 101 pages, and their last 13 lie in two.
  EXPECT_EQ(session.Get().session().bytes(), (101 + 2) * 16 * slot_bytes * num_layers_of_a_kind);
}

}  // namespace
}  // namespace kvrelay::test
