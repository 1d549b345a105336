// Neither drafts nor the layout of the pool change a token, or a bit of its logprobs.
#include "tests/end_to_end/sessions.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

constexpr int kSmallestVocabulary = 67;

// Repeats itself with variations, which gives look-up several ways to go on.
Tokens Refrain(int length) {
  const Tokens verse = SomeTokens(7), odd = SomeTokens(length, 1);
  Tokens tokens;
  for (int i = 0; i < length; ++i)
    tokens.push_back((i % 11 == 10 ? odd[i] : verse[i % 7]) % kSmallestVocabulary);
  return tokens;
}

std::string Printed(const v1::GenerateResponse& response) {
  std::string text;
  for (const v1::Choice& choice : response.choices()) text += choice.DebugString();
  return text;
}

struct Variant {
  const char* name;
  KvLayout layout;
  int max_drafts;
  bool has_draft_model;
};

class UnchangedTest : public ::testing::TestWithParam<Variant> {
 protected:
  static Settings Varied(Settings settings) {
    settings.kv_layout = GetParam().layout;
    settings.engine.max_drafts = GetParam().max_drafts;
    settings.engine.ignores_draft_costs = true;
    settings.has_draft_model = GetParam().has_draft_model;
    return settings;
  }

  static void ExpectDraftsWereTaken(const DecodeWorker& worker) {
    if (GetParam().max_drafts == 0) return;
    EXPECT_GT(worker.stats().totals.num_accepted_tokens, 0);
  }
};

TEST_P(UnchangedTest, RequestsThroughThePairGetThePlainAnswers) {
  const char* const kExtras[] = {
      "logprobs: 3", "n: 3 logprobs: 0 sampling { temperature: 0.9 top_p: 0.9 seed: 7 }",
      "sampling { temperature: 0.5 frequency_penalty: 0.1 repetition_penalty: 1.02 seed: 1 }",
      "logprobs: 0 window { sink: 1 recent: 3 frame_tokens: 8 }"};
  Settings quantised{.weights = WeightFormat::kInt8, .page_size = 5, .kv_dtype = DType::kInt8};
  for (const Settings& settings :
       {Settings(), quantised, TestModel("gemma2"), TestModel("gpt2"), TestModel("gpt_oss")}) {
    const DecodeWorker plain(settings);
    const Pair pair(Varied(settings));
    for (const std::string extra : kExtras) {
      if (settings.model.filename() == "gpt2" && extra.find("window") != extra.npos) continue;
      const v1::GenerateRequest request = Request(Refrain(30), 34, extra);
      EXPECT_EQ(Printed(pair.decode.Generate(request)), Printed(plain.Generate(request)))
          << settings.model << ", " << extra;
    }
    EXPECT_GT(pair.decode.stats().totals.num_remote_tokens, 0);
    if (settings.tokenizer.empty()) ExpectDraftsWereTaken(pair.decode);
  }
}

TEST_P(UnchangedTest, AChoiceThatStopsAmongItsDraftsEndsThere) {
  const DecodeWorker plain, varied(Varied({}));
  const Tokens whole = TokensOf(plain.Generate(Request(Refrain(40), 40)))[0];
  for (const int index : {5, 17, 30}) {
    v1::GenerateRequest request = Request(Refrain(40), 40);
    request.mutable_stopping()->set_min_tokens(index);
    request.mutable_stopping()->add_stop_token_ids(whole[index]);
    EXPECT_EQ(Printed(varied.Generate(request)), Printed(plain.Generate(request)));
  }
}

TEST_P(UnchangedTest, CrowdedRequestsArePreemptedAndGetThePlainAnswers) {
  const DecodeWorker plain, varied(Varied({.num_pages = 24}));
  std::vector<v1::GenerateRequest> requests;
  for (int i = 0; i < 6; ++i) {
    requests.push_back(
        Request(Refrain(20 + 9 * i), 200, "n: 3 sampling { temperature: 0.7 seed: 3 }"));
  }
  std::vector<std::future<v1::GenerateResponse>> responses;
  for (const auto& request : requests) responses.push_back(GenerateAsync(varied.client(), request));
  for (size_t i = 0; i < requests.size(); ++i) {
    EXPECT_EQ(TokensOf(responses[i].get()), TokensOf(plain.Generate(requests[i])));
  }
  EXPECT_GT(varied.stats().num_preemptions, 0);
}

// Returns every answer.
std::string LiveASession(const DecodeWorker& worker, const DecodeWorker& other) {
  const v1::GenerateRequest turn = Request(Refrain(25), 30, "logprobs: 2");
  const TestSession session(worker.client());
  std::string story = Printed(session.Generate(turn));
  const TestSession fork = session.Fork("length: 37");
  story += Printed(fork.Generate(turn)) + Printed(session.Generate(turn));
  EXPECT_OK(session.Edit("remove { start: 3 stop: 40 }"));
  story += Printed(session.Generate(turn));

  const TempDir folder;
  EXPECT_OK(session.Export(folder / "f", Cat("session_ids: '", fork.id, "'")));
  const v1::ImportSessionsResponse imported =
      other.client().ImportSessions(folder / "f", {}).value();
  for (const v1::Session& copy : imported.sessions()) {
    story += Printed(TestSession(other.client(), copy).Generate(turn));
  }
  return story;
}

TEST_P(UnchangedTest, ASessionIsForkedEditedExportedAndImportedToThePlainAnswers) {
  const Pair pair(Varied({}));
  EXPECT_EQ(LiveASession(pair.decode, DecodeWorker(Varied({}))),
            LiveASession(DecodeWorker(), DecodeWorker()));
  ExpectDraftsWereTaken(pair.decode);
}

INSTANTIATE_TEST_SUITE_P(, UnchangedTest,
                         ::testing::Values(Variant{"LookUp", KvLayout::kPaged, 15, false},
                                           Variant{"DraftModel", KvLayout::kPaged, 31, true},
                                           Variant{"Contiguous", KvLayout::kContiguous, 0, false},
                                           Variant{"ContiguousByLayerWithDrafts",
                                                   KvLayout::kContiguousByLayer, 7, true}),
                         [](const auto& test) { return test.param.name; });

TEST(ExpertsUnchangedTest, PrefixHitsAndPreemptionChangeNoBit) {
  Settings crowded = TestModel("gpt_oss");
  crowded.num_pages = 24;
  const DecodeWorker worker(crowded);
  const auto request = [](int i) {
    return Request(Refrain(40 + 9 * i), 120,
                   "n: 2 logprobs: 2 sampling { temperature: 1 seed: 3 }");
  };
  worker.Generate(Request(Refrain(40), 1));
  std::vector<std::future<v1::GenerateResponse>> responses(4);
  for (int i = 0; i < 4; ++i) responses[i] = GenerateAsync(worker.client(), request(i));
  for (int i = 0; i < 4; ++i) {
    const v1::GenerateResponse response = responses[i].get();
    EXPECT_EQ(Printed(response), Printed(DecodeWorker(TestModel("gpt_oss")).Generate(request(i))));
  }
  EXPECT_GT(worker.stats().num_preemptions, 0);
  EXPECT_GT(worker.stats().totals.num_cached_tokens, 0);
}

TEST(DraftModelTest, GuessesMostOfASampledAnswerThatLookUpCannot) {
  constexpr int kAnswer = 100;
  const auto num_accepted = [](bool has_draft_model) {
    Settings settings;
    settings.engine.max_drafts = 15;
    settings.engine.ignores_draft_costs = true;
    settings.has_draft_model = has_draft_model;
    const Pair pair(settings);
    pair.decode.Generate(Request(SomeTokens(30), kAnswer, "sampling { temperature: 2 seed: 5 }"));
    return pair.decode.stats().totals.num_accepted_tokens;
  };
  EXPECT_LT(num_accepted(false), kAnswer / 4);
  EXPECT_GT(num_accepted(true), kAnswer / 2);
}

}  // namespace
}  // namespace kvrelay::test
