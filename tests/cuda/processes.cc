#include "tests/cuda/processes.h"

#include <csignal>

#include "tests/end_to_end/loopback.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

Child SpawnWorker(const std::string& role, int gpu, Words arguments, const std::string& fault) {
  arguments.insert(arguments.end(),
                   {"--device", gpu == kOnCpu ? "cpu" : Cat("cuda:", gpu), "--kv-memory", "1MiB"});
  // These workers are compared with each other, so the type must not follow the device. A test's
  // own
  // --kv-dtype comes later, and wins.
  arguments.insert(arguments.begin(), {"--kv-dtype", "f16"});
  const std::string name = "kvrelay-" + role;
  return Spawn(gpu == kOnCpu ? ProgramPath(name) : EmulatedPath(name), std::move(arguments),
               {"KVRELAY_EMULATED_NCCL=" + fault});
}

}  // namespace

std::filesystem::path EmulatedPath(const std::string& program) {
  return ProgramPath(Cat("../test-bin/", program, "-emulated"));
}

Child Spawn(const std::filesystem::path& program, Words arguments, Words environment) {
  arguments.insert(arguments.end(), {"--model", SourcePath("models/tiny"), "--listen",
                                     "127.0.0.1:0", "--threads", "1"});
  return {program, std::move(arguments), "", std::move(environment)};
}

Process::Process(const std::string& role, int gpu, Words arguments, const std::string& fault)
    : child(SpawnWorker(role, gpu, std::move(arguments), fault)),
      client(Client::Connect(AwaitAddress(child), {.retry_timeout = {}}).value()) {}

std::string Process::Get(const std::string& path) const {
  return HttpGet(ParseAddress(AwaitAddress(child, "http")).value(), path);
}

int64_t Process::Counter(const std::string& name) const {
  const std::string metrics = Get("/metrics"), key = Cat("\nkvrelay_", name, "_total ");
  const size_t found = metrics.find(key);
  return found == std::string::npos ? 0 : std::stoll(metrics.substr(found + key.size()));
}

std::string Process::Stop() {
  kill(child.pid(), SIGTERM);
  return child.Wait().err;
}

Words Behind(std::initializer_list<const Process*> prefills, Words more) {
  std::string targets;
  for (const Process* prefill : prefills) targets += prefill->client.target() + ",";
  more.insert(more.end(), {"--prefill", targets, "--remote-prefill-min", "0"});
  return more;
}

v1::GenerateRequest Question(const std::string& more) {
  return Parse<v1::GenerateRequest>(
      "chat { messages { role: 'user' content: 'Please say, in a few words of your own, who you "
      "are.' } } "
      "sampling { temperature: 0 } stopping { max_tokens: 6 } logprobs: 0 " +
      more);
}

void ExpectClose(const v1::Choice& actual, const v1::Choice& expected) {
  ASSERT_EQ(actual.text(), expected.text());
  ASSERT_GT(expected.logprobs_size(), 0);
  ASSERT_EQ(actual.logprobs_size(), expected.logprobs_size());
  for (int i = 0; i < expected.logprobs_size(); ++i) {
    EXPECT_NEAR(actual.logprobs(i).sampled().logprob(), expected.logprobs(i).sampled().logprob(),
                0.05);
  }
}

void ExpectRemoteAndClose(const v1::GenerateResponse& response, const v1::Choice& expected) {
  EXPECT_EQ(response.usage().remote_tokens(), response.usage().prompt_tokens() - 1)
      << response.usage().fallback();
  EXPECT_EQ(response.choices_size(), 2);
  for (const v1::Choice& choice : response.choices()) ExpectClose(choice, expected);
}

void ExpectExactKv(const Process& prefill, const Process& decode) {
  const TempDir folder;
  const TestSession session(decode.client);
  EXPECT_EQ(session.Append(SomeTokens(48)).usage().remote_tokens(), 48);
  ASSERT_OK(session.Export(folder / "arrived", "page_size: 16"));
  // From its prefix cache, so nothing is computed again.
  ASSERT_OK(prefill.client.SavePrefill(SomeTokens(48), {}, folder / "computed"));
  EXPECT_TRUE(Slurp(folder / "arrived") == Slurp(folder / "computed"));
}

v1::Choice ExpectedAnswer() {
  return Process("decode", kOnCpu).client.Generate(Question()).value().choices(0);
}

}  // namespace kvrelay::test
