// State-dict files between workers, and the samples of each version.
#include "common/format/state_file.h"
#include "tests/end_to_end/sessions.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

std::vector<LogitRow> NextLogits(DecodeWorker& decode, const TestSession& session) {
  decode.model().TakeLogits();
  session.Generate(Request({9, 10}));
  return decode.model().TakeLogits();
}

TEST(ExportTest, AnyLosslessFormContinuesBitForBitOnAnotherWorker) {
  const TempDir folder;
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kInt8}) {
    DecodeWorker source({.kv_dtype = dtype}), target({.page_size = 7, .kv_dtype = dtype});
    const TestSession session(source.client());
    session.Append(SomeTokens(90));
    ASSERT_OK(session.Edit("remove { start: 11 stop: 30 }"));
    const std::vector<LogitRow> expected = NextLogits(source, session.Fork());
    for (const std::string format : {"", "page_size: 33", "dense: true", "dtype: D_TYPE_F32"}) {
      if (dtype == DType::kInt8 && format.starts_with('d')) continue;  // those requantise
      ASSERT_OK(session.Export(folder / "f", format));
      const TestSession imported = Import(target.client(), folder / "f");
      EXPECT_EQ(imported.tokens(), session.tokens());
      EXPECT_TRUE(NextLogits(target, imported) == expected) << NameOf(dtype) << " " << format;
    }
    EXPECT_EQ(target.stats().pages.num_cached, 0);
  }
}

TEST(ExportTest, ABatchOfForksKeepsItsSharingAndItsMessages) {
  const TempDir folder;
  const DecodeWorker source, target({.kv_dtype = DType::kInt8});
  const TestSession parent(source.client());
  parent.Append(SomeTokens(64));
  const TestSession fork = parent.Fork(), empty(source.client());
  fork.Generate(
      ParseRequest("chat { messages { role: 'user' content: 'Hi' } } stopping { max_tokens: 2 }"));
  ASSERT_OK(parent.Export(folder / "f", Cat("session_ids: ['", fork.id, "', '", empty.id, "']")));
  const v1::ImportSessionsResponse imported =
      target.client()
          .ImportSessions(folder / "f", Parse<v1::ImportOpen>("names: ['a', 'b', 'c']"))
          .value();
  EXPECT_EQ(imported.sessions(0).shared_pages(), 4);
  EXPECT_EQ(imported.sessions(1).messages(), 2);
  EXPECT_EQ(imported.sessions(1).name(), "b");
  EXPECT_EQ(imported.sessions(2).tokens(), 0);
  EXPECT_FALSE(imported.sessions(1).derived_from_tokens());
}

TEST(ExportTest, ThePrefillWorkersResultGoesStraightToAFile) {
  const TempDir folder;
  const PrefillWorker prefill;
  DecodeWorker decode;
  const TestSession computed(decode.client());
  computed.Append(SomeTokens(300));
  const std::vector<LogitRow> expected = NextLogits(decode, computed);
  const Client client = Connect(prefill.address().ToString());
  for (const PrefillFormat format : {PrefillFormat{}, {.dense = true}, {.page_size = 9}}) {
    ASSERT_OK(client.SavePrefill(SomeTokens(300), format, folder / "f"));
    EXPECT_TRUE(NextLogits(decode, Import(decode.client(), folder / "f")) == expected);
  }
  const v1::GenerateRequest resent = Request(SomeTokens(310), 1, "resend: true");
  EXPECT_EQ(Import(decode.client(), folder / "f").Generate(resent).usage().cached_tokens(), 300);
  EXPECT_EQ(StateFile::Open(folder / "f")->manifest().geometry.page_size, 9);
  EXPECT_THAT(decode.client().SavePrefill(SomeTokens(3), {}, folder / "g"),
              FailsWith("not a prefill worker"));
}

TEST(ExportTest, AForeignOrDamagedFileIsRefusedByNameAndChangesNothing) {
  const TempDir folder;
  const DecodeWorker decode, other({.weights = WeightFormat::kInt8});
  const TestSession session(decode.client());
  session.Append(SomeTokens(2000));
  ASSERT_OK(session.Export(folder / "good"));
  EXPECT_THAT(other.client().ImportSessions(folder / "good", {}),
              FailsWith("good: the state dict is from another model; they differ in quantization"));
  WriteFile(folder / "short", Slurp(folder / "good").substr(0, 9000));
  EXPECT_THAT(other.client().ImportSessions(folder / "short", {}), FailsWith("truncated"));
  EXPECT_EQ(other.client().ListSessions({})->sessions_size(), 0);
  EXPECT_THAT(session.Export(folder / "good", "page_size: -1"), FailsWith("page_size"));
  EXPECT_OK(StateFile::Open(folder / "good"));
}

// tests/data/state/README.md says how the samples were made.
TEST(ExportTest, TheSamplesOfVersionOneOpenWhole) {
  const TempDir state_dir(DataPath("state/v1/state-dir"));
  const DecodeWorker decode({.sessions = {state_dir.path()}});
  const v1::ListSessionsResponse listed = decode.client().ListSessions({}).value();
  ASSERT_EQ(listed.sessions_size(), 2);
  const TestSession plain(decode.client(), listed.sessions(0)),
      windowed(decode.client(), listed.sessions(1));

  const TestSession twin(decode.client());
  v1::GenerateRequest turn = ParseRequest(
      "chat { messages { role: 'user' content: 'Who are you?' } } sampling { temperature: 0 } "
      "stopping { max_tokens: 8 }");
  const auto expect_like_twin = [&](const TestSession& sample, int num_messages) {
    EXPECT_EQ(sample.tokens(), twin.tokens());
    EXPECT_EQ(sample.Get().session().next_position(), twin.Get().session().next_position());
    EXPECT_EQ(sample.Get().messages_size(), num_messages);
    EXPECT_EQ(TokensOf(sample.Generate(turn)), TokensOf(twin.Fork().Generate(turn)));
  };
  twin.Generate(turn);
  expect_like_twin(plain, 2);
  turn.MergeFrom(ParseRequest("window { sink: 1 recent: 5 frame_tokens: 4 }"));
  twin.Generate(turn);
  // Version 1 kept the messages that a window had cut.
  expect_like_twin(windowed, 4);
  for (const char* name : {"paged", "dense", "int8"}) {
    SCOPED_TRACE(name);
    expect_like_twin(Import(decode.client(), DataPath(Cat("state/v1/", name, ".safetensors"))), 4);
  }
}

}  // namespace
}  // namespace kvrelay::test
