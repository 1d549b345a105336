// The command against real workers with the bundled model.
#include <absl/strings/match.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <list>

#include "common/base/json.h"
#include "common/base/status.h"
#include "tests/support/child.h"
#include "tests/support/threads.h"

namespace kvrelay::test {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;
using Words = std::vector<std::string>;

constexpr char kSentence[] = "A KV cache holds the keys and values";

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class SessionCommandTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(Eventually([&] { return up.OutputSoFar().ends_with('\n'); }));
    const std::string line = up.OutputSoFar();
    const size_t start = line.find('=') + 1;
    target = line.substr(start, line.find(' ', start) - start);
  }

  Outcome Kvrelay(const Words& arguments, std::string_view input = "") const {
    return Child(ProgramPath("kvrelay"), arguments, input, {"KVRELAY_TARGET=" + target}).Wait();
  }

  std::string Text(const Words& arguments, std::string_view input = "") const {
    const Outcome outcome = Kvrelay(arguments, input);
    EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
    return outcome.out;
  }

  Json Session(const Words& arguments) const {
    return Json::parse(Text(Words{"session"} + arguments + Words{"--json"}));
  }
  Json Contents(const std::string& name) const {
    return Session({"info", name, "--contents"})["contents"];
  }
  Json NumSessions() const { return Session({"list"})["totals"]["sessions"]; }

  // The ids of 12 greedy tokens.
  Json Generate(const Words& flags) const {
    return Json::parse(
        Text(Words{"generate", "--json"} + greedy + flags))["choices"][0]["token_ids"];
  }

  void ExpectError(const Words& arguments, const std::string& message) const {
    const Outcome outcome = Kvrelay(arguments);
    EXPECT_THAT(outcome.exit_code, ::testing::AnyOf(1, 2)) << message;
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }

  const Words greedy = {"--temperature", "0", "--max-tokens", "12", "--ignore-eos"};
  TempDir folder;
  Child up{ProgramPath("kvrelay"),
           {"up", "--model", SourcePath("models/tiny"), "--listen", "127.0.0.1:0", "--threads", "1",
            "--kv-memory", "8MiB", "--state-dir", folder / "state"}};
  std::string target;
};

TEST_F(SessionCommandTest, ForksFilesAndEmbeddingsAllContinueAsThePromptWould) {
  const Json expected = Generate({"--prompt", kSentence});
  ASSERT_EQ(expected.size(), 12);
  const Json first = Session({"append", "chat", kSentence});  // a name may be a subcommand's
  EXPECT_EQ(Session({"fork", first["id"], "list"})["shared_pages"], first["pages"]);
  Session({"export", "chat", "list", folder / "both", "--page-size", "3"});
  EXPECT_EQ(Session({"import", "a", "b", folder / "both"})["sessions"].size(), 2);
  Text({"prefill", "--prompt", kSentence, "--format", "dense", folder / "dense"});
  Session({"append", "replaced", "Something else"});
  ExpectError({"session", "import", "replaced", folder / "dense"}, "--replace");
  Session({"import", "replaced", folder / "dense", "--replace"});
  for (const char* name : {"chat", "list", "b", "replaced"}) {
    EXPECT_EQ(Generate({"--session", name}), expected) << name;
  }
  EXPECT_EQ(Generate({"--session", "chat", "--resend", "--prompt", kSentence}), expected);

  WriteFile(folder / "embeddings", Text({"embed", "A KV cache holds"}));
  EXPECT_EQ(Generate({"--embeddings", folder / "embeddings", "--prompt", " the keys and values"}),
            expected);
}

TEST_F(SessionCommandTest, EachEditKeepsTheTokensThatItNames) {
  Session({"append", "all", "--token-ids", "10,11,12,13,14,15,16,17"});
  const auto expect = [&](const std::string& edit, const Words& arguments,
                          const std::vector<int>& kept, int next_position) {
    Session({"fork", "all", "x"});
    EXPECT_EQ(Session(Words{edit, "x"} + arguments)["next_position"], next_position) << edit;
    EXPECT_EQ(Contents("x")["token_ids"], Json(kept)) << edit;
    Session({"delete", "x"});
  };
  expect("pop", {"5"}, {10, 11, 12}, 3);
  expect("truncate", {"2"}, {10, 11}, 2);
  expect("remove", {"1", "6"}, {10, 16, 17}, 8);
  expect("gather", {"3,5", "7", "--offset", "1", "--positions", "compact"}, {10, 13, 15, 17}, 4);
  expect("window", {"--sink", "1", "--recent", "2", "--frame-tokens", "2"},
         {10, 11, 14, 15, 16, 17}, 8);
  expect("clear", {}, {}, 0);
  const Json fork = Session({"fork", "all", "short", "--length", "3", "--ttl", "500"});
  EXPECT_EQ(fork["tokens"], 3);
  EXPECT_EQ(fork["ttl_seconds"], 500);
  EXPECT_EQ(Session({"ttl", "short", "0"})["ttl_seconds"], 0);
}

TEST_F(SessionCommandTest, MistakesCreateAndDeleteNothing) {
  Session({"create", "kept"});
  const std::string id(32, 'a');
  WriteFile(folder / "junk", "{}");
  ExpectError({"session", "pop", "typo", "1"}, "no session named \"typo\"");
  ExpectError({"session", "delete", "kept", "typo"}, "no session named \"typo\"");
  ExpectError({"session", "delete", ""}, "cannot be empty");
  ExpectError({"generate", "--session", id, "--prompt", "a"}, "no session");
  ExpectError({"generate", "--session", "new"}, "no session named \"new\"");
  ExpectError({"generate", "--session", "new", "--token-ids", "99999"}, "99999");
  ExpectError({"generate", "--session", "kept", "--token-ids", "99999"}, "99999");
  ExpectError({"generate", "--embeddings", folder / "junk"}, "embeddings.values");
  ExpectError({"session", "append", "new", "--token-ids", "99999"}, "99999");
  ExpectError({"session", "import", "new", folder / "junk"}, "junk");
  ExpectError({"session", "export", "kept"}, "and then the file");
  EXPECT_EQ(NumSessions(), 1);
  EXPECT_EQ(Session({"info", "kept"})["tokens"], 0);
}

TEST_F(SessionCommandTest, CommandsThatRaceToCreateANameShareOneSession) {
  std::list<Child> racers;
  for (int i = 0; i < 6; ++i) {
    racers.emplace_back(ProgramPath("kvrelay"),
                        Words{"session", "append", "one", "--token-ids", "7", "--target", target});
  }
  for (Child& racer : racers) EXPECT_EQ(racer.Wait().err, "");
  EXPECT_EQ(Session({"info", "one"})["tokens"], 6);
}

TEST_F(SessionCommandTest, AChatOnTheWorkerIsTheSameChatWithOneSystemMessage) {
  const Words chat = Words{"chat", "--system", "Be brief."} + greedy;
  const Words kept = chat + Words{"--session", "s"};
  Text(kept, "Hello\n");
  std::string answers = Text(kept, "/clear\nWhat is prefill?\n");
  answers += Text(kept, "What is decode?\n");
  EXPECT_EQ(answers, Text(chat, "What is prefill?\nWhat is decode?\n"));
  Session({"append", "s", "--system", "Be brief.", "--user", "u", "--assistant", "a"});
  ExpectError({"generate", "--session", "s", "--system", "Ramble.", "--prompt", "a"},
              "another system message");
  const Json contents = Contents("s");
  std::string roles;
  for (const Json& message : contents["messages"]) roles += message["role"].get<std::string>()[0];
  EXPECT_EQ(roles, "suauaua");
}

TEST_F(SessionCommandTest, AWindowBoundsAChatAndLeavesNoSessionOfItsOwn) {
  const Words chat = Words{"chat", "--window", "1,2,4"} + greedy;
  const std::string questions = "What is prefill?\nWhat is decode?\n";
  const std::string answers = Text(chat, questions);
  EXPECT_EQ(NumSessions(), 0);
  EXPECT_EQ(Text(chat + Words{"--session", "s"}, questions), answers);
  EXPECT_LE(Session({"info", "s"})["tokens"], 12);
}

TEST_F(SessionCommandTest, AnInlineFunctionPrintsOnlyWhatStays) {
  const Words generate = Words{"generate", "--prompt", "A KV cache holds"} + greedy;
  ASSERT_THAT(Text(generate), StartsWith(" the keys and values of"));

  // The injection has the marker in it, after a special token that the text leaves out.
  const Words inject = generate + Words{"--on", "key", "--inject", "<|im_start|>[key]"};
  const std::string printed = Text(inject);
  EXPECT_THAT(printed, StartsWith(" the key[key]"));
  EXPECT_FALSE(absl::StrContains(printed, "[key["));
  EXPECT_EQ(
      Json::parse(Text(inject + Words{"--json"}))["choices"][0]["text"].get<std::string>() + "\n",
      printed);

  const Words tool = generate + Words{"--from", "the ", "--on", " values", "--tool"};
  EXPECT_THAT(Text(tool + Words{"tr a-z A-Z; echo"}), StartsWith(" the keys and valuesKEYS AND"));
  ExpectError(tool + Words{"exit 3", "--session", "s"}, "--tool: it exited with status 3");
  EXPECT_EQ(NumSessions(), 0);
}

}  // namespace
}  // namespace kvrelay::test
