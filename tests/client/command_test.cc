#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include "common/base/version.h"
#include "tests/client/fake_worker.h"
#include "tests/support/child.h"
#include "tests/support/threads.h"

namespace kvrelay::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using Words = std::vector<std::string>;
using namespace std::string_literals;

class CommandTest : public ::testing::Test {
 protected:
  Outcome Kvrelay(Words arguments, std::string_view input = "") {
    return Child(ProgramPath("kvrelay"), std::move(arguments), input,
                 {"KVRELAY_TARGET=" + worker.address(), "HF_HUB_OFFLINE=1",
                  "HF_HOME=" + folder.path().string()})
        .Wait();
  }

  void ExpectRequest(const std::string& text_format) {
    v1::GenerateRequest expected;
    expected.mutable_sampling();
    expected.mutable_stopping();
    ASSERT_TRUE(google::protobuf::TextFormat::MergeFromString(text_format, &expected));
    EXPECT_EQ(worker.last_generate().DebugString(), expected.DebugString());
  }

  void ExpectError(const Words& arguments, const std::string& message,
                   std::string_view input = "") {
    const Outcome outcome = Kvrelay(arguments, input);
    EXPECT_THAT(outcome.exit_code, ::testing::AnyOf(1, 2)) << message;
    EXPECT_EQ(outcome.out, "");
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }

  FakeWorker worker;
  TempDir folder;
};

TEST_F(CommandTest, GeneratePrintsTheTextAndLeavesAbsentFieldsUnset) {
  const Outcome outcome = Kvrelay({"generate", "--prompt", "hi"});
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  EXPECT_EQ(outcome.out, "hello 0\n");
  ExpectRequest("text: 'hi'");
}

TEST_F(CommandTest, TextAppearsBeforeTheAnswerEnds) {
  const Child child(ProgramPath("kvrelay"),
                    {"generate", "--target", worker.address(), "--prompt", "hang"});
  EXPECT_TRUE(Eventually([&] { return child.OutputSoFar() == "hel"; }));
}

TEST_F(CommandTest, EveryFlagReachesItsField) {
  // clang-format off
  const Outcome outcome = Kvrelay({
      "generate", "--token-ids", "5,6", "--temperature", "0", "--top-p", "0.5", "--top-k", "-1",
      "--min-p", "0.25", "--repetition-penalty", "1.5", "--presence-penalty", "-2",
      "--frequency-penalty", "2", "--logit-bias", "3=-100", "--logit-bias", "4=1.5",
      "--seed", "18446744073709551615", "--max-tokens", "010", "--min-tokens", "2",
      "--stop", "[a,b]", "--stop", "--", "--stop-token-ids", "7,8", "--stop-token-sequence", "1,2",
      "--stop-token-sequence", "3", "--ignore-eos", "-n", "2", "--logprobs", "0",
      "--keep-special-tokens", "--request-id", "mine"});
  // clang-format on
  ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
  ExpectRequest(R"(
      token_ids { ids: [5, 6] }
      sampling {
        temperature: 0 top_p: 0.5 top_k: -1 min_p: 0.25 repetition_penalty: 1.5
        presence_penalty: -2 frequency_penalty: 2 seed: 18446744073709551615
        logit_bias { key: 3 value: -100 } logit_bias { key: 4 value: 1.5 }
      }
      stopping {
        max_tokens: 10 min_tokens: 2 stop: ['[a,b]', '--'] stop_token_ids: [7, 8] ignore_eos: true
        stop_token_sequences { ids: [1, 2] } stop_token_sequences { ids: 3 }
      }
      n: 2 logprobs: 0 keep_special_tokens: true request_id: 'mine')");
  EXPECT_THAT(outcome.out, HasSubstr("104   -0.1000\n"));
}

TEST_F(CommandTest, AnEmptyPromptIsLeftToTheWorker) {
  Kvrelay({"generate", "--prompt", ""});
  ExpectRequest("text: ''");
}

TEST_F(CommandTest, ASystemMessageImpliesTheChatTemplate) {
  Kvrelay({"generate", "--prompt", "hi", "--system", "be brief"});
  ExpectRequest(R"(chat { messages { role: 'system' content: 'be brief' }
                          messages { role: 'user' content: 'hi' } })");
}

TEST_F(CommandTest, ForksArePrintedOneBelowTheOther) {
  EXPECT_EQ(Kvrelay({"generate", "--prompt", "hi", "-n", "3"}).out,
            "[0] hello 0\n[1] hello 1\n[2] hello 2\n");
}

TEST_F(CommandTest, JsonHasEveryFieldAndPlainNumbers) {
  EXPECT_EQ(Kvrelay({"generate", "--prompt", "hi", "--json"}).out,
            R"({"request_id":"r1","choices":[{"index":0,"text":"hello 0",)"
            R"("token_ids":[104,101,108,108,111,32,48],"logprobs":[],"finish_reason":"stop"}],)"
            R"("usage":{"prompt_tokens":40,"cached_tokens":0,"remote_tokens":39,)"
            R"("completion_tokens":0,"kv_bytes_received":5368709120,"shared_pages":0,)"
            R"("fallback":"peer lost","kv_bytes_uploaded":0,"accepted_draft_tokens":0},)"
            R"("timing":{"queue_ms":0.0,"prefill_ms":12.5,)"
            R"("transfer_ms":0.0,"first_token_ms":0.0,"total_ms":0.0,"decode_tokens_per_s":0.0},)"
            R"("seed":18446744073709551615})"
            "\n");
  EXPECT_THAT(Kvrelay({"generate", "--prompt", "hi", "--json", "-n", "2", "--logprobs", "0"}).out,
              HasSubstr(R"({"token_id":49,"logprob":-0.1},"top":[]}],"finish_reason":"length")"));
}

TEST_F(CommandTest, StatsGoToStandardError) {
  const Outcome outcome = Kvrelay({"generate", "--prompt", "hi", "--stats"});
  EXPECT_EQ(outcome.out, "hello 0\n");
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("prefill 12.5 ms"), HasSubstr("0 cached, 39 remote"),
                                 HasSubstr("5.0 GiB"), HasSubstr("peer lost")));
}

TEST_F(CommandTest, APromptFileMayBeUtf8WithAMarkOrUtf16) {
  for (const std::string& bytes : {"\xEF\xBB\xBFé😀\n"s, "\xFF\xFE\xE9\0\x3D\xD8\0\xDE\n\0"s,
                                   "\xFE\xFF\0\xE9\xD8\x3D\xDE\0\0\n"s}) {
    WriteFile(folder / "prompt", bytes);
    EXPECT_EQ(Kvrelay({"generate", "--prompt-file", folder / "prompt"}).exit_code, 0);
    EXPECT_EQ(worker.last_generate().text(), "é😀\n");
  }
  Kvrelay({"generate", "--prompt-file", "-"}, "piped");
  EXPECT_EQ(worker.last_generate().text(), "piped");
}

TEST_F(CommandTest, OtherEncodingsAreRefused) {
  const Words from_input = {"generate", "--prompt-file", "-"};
  ExpectError(from_input, "not valid UTF-8 at byte 3", "caf\xE9");
  ExpectError(from_input, "UTF-16", "h\0i\0"s);
  ExpectError(from_input, "not valid UTF-16", "\xFF\xFE\x3D\xD8");
  ExpectError({"generate", "--prompt", "caf\xE9"}, "not valid UTF-8");
}

TEST_F(CommandTest, MistakesAreNamedOnStandardError) {
  const ClosedPort closed;
  ExpectError({}, "generate");
  ExpectError({"generat"}, "generat");
  ExpectError({"generate"}, "--prompt");
  ExpectError({"generate", "--prompt", "a", "--token-ids", "1"}, "excludes");
  ExpectError({"generate", "--chat", "--token-ids", "1"}, "takes text");
  ExpectError({"generate", "--prompt-file", folder / "missing"}, "missing");
  ExpectError({"generate", "--prompt", "a", "--seed", "-1"}, "--seed");
  ExpectError({"generate", "--prompt", "a", "--max-tokens", "4294967297"}, "--max-tokens");
  ExpectError({"generate", "--prompt", "a", "--temperature", "nan"}, "--temperature");
  ExpectError({"generate", "--prompt", "hang", "--json", "--timeout", "0.1"}, "timeout");
  ExpectError({"detokenize", "1,x"}, "\"x\" is not a token id");
  ExpectError({"info", "--target", closed.address()}, closed.address());
  ExpectError({"generate", "--prompt", "a", "--target", closed.address()}, closed.address());
  ExpectError({"generate", "--prompt", "a", "--resend"}, "--session");
  ExpectError({"generate", "--prompt", "a", "--window", "4"}, "SINK,RECENT");
  ExpectError({"generate", "--prompt", "a", "--on", "="}, "--inject or --tool");
  ExpectError({"session"}, "fork");
  ExpectError({"session", "export", "a", "file", "--dtype", "f8"}, "--dtype");
  ExpectError({"pull", "org/absent"}, "HF_HUB_OFFLINE");
}

TEST_F(CommandTest, AStreamThatBreaksOffFails) {
  const Outcome outcome = Kvrelay({"generate", "--prompt", "fail"});
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_EQ(outcome.out, "hel\n");
  EXPECT_THAT(outcome.err, HasSubstr("kvrelay: no room\n"));
}

TEST_F(CommandTest, ChatResendsTheConversationSinceItWasCleared) {
  const Outcome outcome = Kvrelay({"chat", "--system", "s"}, "gone\n/clear\none\r\n\ntwo");
  EXPECT_EQ(outcome.exit_code, 0);
  EXPECT_EQ(outcome.out, "hello 0\nhello 0\nhello 0\n");
  ExpectRequest(R"(chat { messages { role: 'system' content: 's' }
                          messages { role: 'user' content: 'one' }
                          messages { role: 'assistant' content: 'hello 0' }
                          messages { role: 'user' content: 'two' } })");
}

TEST_F(CommandTest, TokenizeTakesItsTextInThreeWays) {
  EXPECT_EQ(Kvrelay({"tokenize", "up"}).out, "117 112\n");
  EXPECT_EQ(Kvrelay({"tokenize", "--prompt", "ab", "--json"}).out, "{\"token_ids\":[97,98]}\n");
  EXPECT_FALSE(worker.last_tokenize().has_add_special_tokens());
  EXPECT_EQ(Kvrelay({"tokenize", "--prompt-file", "-", "--no-special-tokens"}, "c").out, "99\n");
  EXPECT_TRUE(worker.last_tokenize().has_add_special_tokens());
}

TEST_F(CommandTest, DetokenizeTakesIdsApartOrAsAList) {
  EXPECT_EQ(Kvrelay({"detokenize", "97", "98,99", "100"}).out, "abcd\n");
  EXPECT_EQ(Kvrelay({"detokenize", "[97, 34]", "--json"}).out, "{\"text\":\"a\\\"\"}\n");
}

TEST_F(CommandTest, InfoShowsTheModelAndTheCache) {
  EXPECT_THAT(Kvrelay({"info"}).out, AllOf(HasSubstr("org/fake"), HasSubstr("77 free")));
  EXPECT_THAT(Kvrelay({"info", "--json"}).out,
              AllOf(HasSubstr(R"({"model":{"model":"org/fake")"), HasSubstr(R"("kv_dtype":"bf16")"),
                    HasSubstr(R"("free_pages":77)")));
}

TEST_F(CommandTest, PullPrintsTheFolder) {
  const std::string path = folder.path();
  EXPECT_EQ(Kvrelay({"pull", path}).out, path + "\n");
  EXPECT_EQ(Kvrelay({"pull", "--model", path, "--json"}).out, "{\"path\":\"" + path + "\"}\n");
}

TEST_F(CommandTest, PrintsItsVersion) {
  EXPECT_EQ(Kvrelay({"--version"}).out, "kvrelay "s + Version() + "\n");
}

}  // namespace
}  // namespace kvrelay::test
