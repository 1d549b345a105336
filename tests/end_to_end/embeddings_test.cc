// Prompts that hold embeddings, held to those of their tokens.
#include <cmath>

#include "tests/end_to_end/sessions.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

v1::Embeddings Embed(const Client& client, const Tokens& tokens) {
  v1::EmbedRequest request;
  request.mutable_token_ids()->mutable_ids()->Add(tokens.begin(), tokens.end());
  return client.Embed(request).value().embeddings();
}

TEST(EmbeddingsTest, GiveTheBitsOfTheirTokensThroughThePairAndStayOutOfTheCaches) {
  for (const Settings& settings : {Settings(), TestModel("gpt2")}) {
    Pair pair(settings);
    Tokens tokens = SomeTokens(70);
    for (Token& token : tokens) token %= 60;
    v1::GenerateRequest request = Request({});
    v1::PromptParts& parts = *request.mutable_parts();
    parts.add_parts()->mutable_token_ids()->mutable_ids()->Add(tokens.begin(), tokens.begin() + 20);
    *parts.add_parts()->mutable_embeddings() =
        Embed(pair.decode.client(), {tokens.begin() + 20, tokens.end()});
    DecodeWorker alone(settings);
    alone.Generate(Request(tokens));
    const std::vector<LogitRow> expected = alone.model().TakeLogits();
    for (const int num_cached : {0, 16}) {
      ExpectRemote(pair.decode.Generate(request), 69 - num_cached);
      EXPECT_TRUE(pair.decode.model().TakeLogits() == expected);
    }
    ASSERT_TRUE(pair.prefill.BecomesIdle());
    EXPECT_EQ(pair.prefill.stats().pages.num_cached, 1);
  }
}

TEST(EmbeddingsTest, ASessionKeepsThemAndBadOnesAreRefused) {
  const DecodeWorker decode({.num_pages = 4});
  const TestSession session(decode.client());
  auto append = session.With<v1::AppendToSessionRequest>("");
  v1::Embeddings& embeddings = *append.mutable_parts()->add_parts()->mutable_embeddings();
  embeddings = Embed(decode.client(), SomeTokens(20));
  ASSERT_OK(decode.client().AppendToSession(append));
  decode.Generate(Request(SomeTokens(60, 2)));
  EXPECT_EQ(session.Get().session().residence(), v1::RESIDENCE_HOST);
  EXPECT_THAT(decode.client().Generate(session.Turn({})), FailsWith("add at least one token"));
  EXPECT_EQ(TokensOf(session.Generate(Request({9}, 4, "sampling { repetition_penalty: 1.0001 }"))),
            Alone(Request(Join(SomeTokens(20), {9}))));

  embeddings.set_hidden_size(160);
  EXPECT_THAT(decode.client().AppendToSession(append), FailsWith("hidden_size is 128"));
  embeddings.set_hidden_size(128);
  embeddings.set_values(3, NAN);
  EXPECT_THAT(decode.client().AppendToSession(append), FailsWith("not finite"));
  EXPECT_THAT(decode.client().Generate(session.Turn(Request({kNoToken, 5}))),
              FailsWith("token id -1"));
}

}  // namespace
}  // namespace kvrelay::test
