// Worker processes on the emulated GPU, held to one on the CPU.
#include <csignal>

#include "tests/end_to_end/sessions.h"
#include "tests/support/child.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::HasSubstr;
using Words = std::vector<std::string>;

Child Spawn(const std::filesystem::path& program, Words arguments) {
  arguments.insert(arguments.end(), {"--model", SourcePath("models/tiny"), "--listen",
                                     "127.0.0.1:0", "--threads", "1"});
  return Child(program, std::move(arguments));
}

Child SpawnWorker(const std::string& role, bool is_on_gpu, Words arguments) {
  arguments.insert(arguments.end(),
                   {"--device", is_on_gpu ? "cuda" : "cpu", "--kv-memory", "1MiB"});
  const std::string name = "kvrelay-" + role;
  return Spawn(ProgramPath(is_on_gpu ? Cat("../test-bin/", name, "-emulated") : name),
               std::move(arguments));
}

struct Process {
  Process(const std::string& role, bool is_on_gpu, Words arguments = {})
      : child(SpawnWorker(role, is_on_gpu, std::move(arguments))),
        client(Client::Connect(AwaitAddress(child)).value()) {}

  static std::string AwaitAddress(const Child& child) {
    EXPECT_TRUE(Eventually([&] { return child.OutputSoFar().ends_with('\n'); }));
    const std::string line = child.OutputSoFar();
    const size_t start = line.find('=') + 1;
    return line.substr(start, line.find(' ', start) - start);
  }

  Child child;
  Client client;
};

v1::GenerateRequest Question(const std::string& more = "") {
  return Parse<v1::GenerateRequest>(
      "chat { messages { role: 'user' content: 'Please say, in a few words of your own, who you "
      "are.' } } "
      "sampling { temperature: 0 } stopping { max_tokens: 6 } logprobs: 0 " +
      more);
}

void ExpectClose(const v1::Choice& actual, const v1::Choice& expected) {
  ASSERT_EQ(actual.text(), expected.text());
  for (int i = 0; i < expected.logprobs_size(); ++i) {
    EXPECT_NEAR(actual.logprobs(i).sampled().logprob(), expected.logprobs(i).sampled().logprob(),
                0.05);
  }
}

TEST(GpuWorkersTest, EitherWorkerOnTheGpuGivesTheCpusAnswer) {
  const v1::Choice expected =
      Process("decode", false).client.Generate(Question()).value().choices(0);
  for (const auto [prefill_on_gpu, decode_on_gpu] :
       {std::array{true, true}, {true, false}, {false, true}}) {
    const Process prefill("prefill", prefill_on_gpu);
    const Process decode("decode", decode_on_gpu,
                         {"--prefill", prefill.client.target(), "--remote-prefill-min", "0"});
    const v1::GenerateResponse response = decode.client.Generate(Question("n: 2")).value();
    EXPECT_EQ(response.usage().remote_tokens(), response.usage().prompt_tokens() - 1)
        << response.usage().fallback();
    for (const v1::Choice& choice : response.choices()) ExpectClose(choice, expected);
  }
}

TEST(GpuWorkersTest, TheKvThatArrivesIsTheKvThatWasComputed) {
  const TempDir folder;
  const Process prefill("prefill", true);
  const Process decode("decode", true, {"--prefill", prefill.client.target(), "--page-size", "5"});
  const TestSession session(decode.client);
  EXPECT_EQ(session.Append(SomeTokens(48)).usage().remote_tokens(), 48);
  ASSERT_OK(session.Export(folder / "arrived", "page_size: 16"));
  // From its prefix cache, so nothing is computed again.
  ASSERT_OK(prefill.client.SavePrefill(SomeTokens(48), {}, folder / "computed"));
  EXPECT_TRUE(Slurp(folder / "arrived") == Slurp(folder / "computed"));
}

TEST(GpuWorkersTest, QuantisedWeightsAndWindowsGiveTheCpusAnswer) {
  const Words flags = {"--weights", "int8", "--kv-dtype", "int8", "--weight-cache", "off"};
  const v1::GenerateRequest request = Question("window { sink: 1 recent: 3 frame_tokens: 8 }");
  ExpectClose(Process("decode", true, flags).client.Generate(request).value().choices(0),
              Process("decode", false, flags).client.Generate(request).value().choices(0));
}

TEST(GpuWorkersTest, ThePoolTakesWhatTheGpuMemoryLimitLeaves) {
  const std::filesystem::path program = ProgramPath("../test-bin/kvrelay-decode-emulated");
  const Child child = Spawn(program, {"--gpu-memory", "100MiB"});
  const v1::GetCacheStatsResponse stats =
      Client::Connect(Process::AwaitAddress(child))->GetCacheStats().value();
  EXPECT_THAT(stats.total_pages() * stats.page_bytes(),
              ::testing::AllOf(::testing::Gt(80 << 20), ::testing::Lt(90 << 20)));
  EXPECT_THAT(Spawn(program, {"--gpu-memory", "100MiB", "--kv-memory", "100MiB"}).Wait().err,
              HasSubstr("--gpu-memory"));
  EXPECT_THAT(Spawn(program, {"--device", "cuda:1"}).Wait().err, HasSubstr("no GPU 1"));
}

TEST(GpuWorkersTest, WithoutAGpuTheRealProgramSaysSoAndUsesTheCpuUnlessToldNotTo) {
  Child automatic = Spawn(ProgramPath("kvrelay-decode"), {});
  EXPECT_THAT(Client::Connect(Process::AwaitAddress(automatic))->GetModelInfo()->numerics_id(),
              HasSubstr("/cpu-"));
  kill(automatic.pid(), SIGTERM);
  EXPECT_THAT(automatic.Wait().err, HasSubstr("no GPU was found"));
  const Outcome refused = Spawn(ProgramPath("kvrelay-decode"), {"--device", "cuda"}).Wait();
  EXPECT_EQ(refused.exit_code, 1);
  EXPECT_THAT(refused.err, HasSubstr("no GPU was found"));
  EXPECT_EQ(Slurp(ProgramPath("kvrelay-decode")).find("emulated GPU"), std::string::npos);
}

}  // namespace
}  // namespace kvrelay::test
