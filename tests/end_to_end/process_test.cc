// The workers as processes: starting, refusing to start, dying and coming back.
#include <absl/strings/str_replace.h>

#include <atomic>
#include <csignal>
#include <optional>
#include <set>

#include "common/worker/memory.h"
#include "kvrelay/v1/prefill.pb.h"
#include "tests/end_to_end/loopback.h"
#include "tests/end_to_end/sessions.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/checkpoint_copy.h"
#include "tests/support/child.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using Words = std::vector<std::string>;

// The bundled model on free ports, unless the arguments say otherwise.
Child Spawn(const std::string& role, const Words& arguments, Words environment = {}) {
  environment.push_back("KVRELAY_MODEL=" + SourcePath("models/tiny").string());
  environment.push_back("KVRELAY_LISTEN=127.0.0.1:0");
  environment.push_back("KVRELAY_THREADS=1");
  return Child(ProgramPath("kvrelay-" + role), arguments, "", environment);
}

struct WorkerProcess {
  explicit WorkerProcess(const std::string& role, const Words& arguments = {})
      : child(Spawn(role, arguments)),
        grpc(ParseAddress(AwaitAddress(child)).value()),
        http(ParseAddress(AwaitAddress(child, "http")).value()) {
    EXPECT_THAT(child.OutputSoFar(), HasSubstr("kvrelay-" + role + " ready grpc="));
  }

  Outcome Signal(int number) {
    kill(child.pid(), number);
    return child.Wait();
  }

  Child child;
  Address grpc;
  Address http;
};

void ExpectRefusal(const Words& arguments, const std::string& cause,
                   const Words& environment = {}) {
  const Outcome outcome = Spawn("decode", arguments, environment).Wait();
  EXPECT_THAT(outcome.exit_code, ::testing::AnyOf(1, 2));
  EXPECT_THAT(outcome.err, HasSubstr(cause));
  EXPECT_EQ(outcome.out, "");
}

// Each attempt must be right; sooner or later one gets its KV from the prefill worker.
bool Heals(DecodeWorker& decode) {
  int seed = 100;
  return Eventually([&] {
    const v1::GenerateRequest request = Request(SomeTokens(20, ++seed));
    const v1::GenerateResponse response = decode.Generate(request);
    EXPECT_EQ(TokensOf(response), Alone(request));
    return response.usage().remote_tokens() == 19;
  });
}

TEST(ProcessTest, TwoProcessesAnswerFromRemoteKvAndShowItInTheirMetrics) {
  WorkerProcess prefill("prefill", {"--page-size", "32"});
  WorkerProcess decode("decode", {"--prefill", prefill.grpc.ToString(), "--kv-memory", "120KiB"});
  const v1::GenerateRequest request = Request(SomeTokens(100));
  const v1::GenerateResponse response = Succeed(Connect(decode.grpc.ToString()).Generate(request));
  ExpectRemote(response, 99);
  EXPECT_EQ(TokensOf(response), Alone(request));

  EXPECT_THAT(HttpGet(decode.http, "/metrics"),
              AllOf(HasSubstr("\nkvrelay_kv_pages{state=\"free\"} 4\n"),
                    HasSubstr("\nkvrelay_kv_pages{state=\"cached\"} 6\n"),
                    HasSubstr("\nkvrelay_remote_tokens_total 99\n")));
  for (WorkerProcess* worker : {&decode, &prefill}) {
    EXPECT_THAT(HttpGet(worker->http, "/health"), StartsWith("HTTP/1.1 200"));
    EXPECT_THAT(HttpGet(worker->http, "/other"), StartsWith("HTTP/1.1 404"));
    EXPECT_TRUE(Eventually([&] {
      return HttpGet(worker->http, "/metrics").find("{state=\"in_use\"} 0\n") != std::string::npos;
    }));
    EXPECT_EQ(worker->Signal(SIGTERM).exit_code, 0);
  }
}

TEST(ProcessTest, WithItsPrefillWorkerDownDecodeAnswersAndLogsWhy) {
  const std::string gone = PrefillWorker().address().ToString();
  WorkerProcess decode("decode", {"--prefill", gone});
  const v1::GenerateRequest request = Request(SomeTokens(100), 4, "request_id: 'r1'");
  EXPECT_EQ(TokensOf(Succeed(Connect(decode.grpc.ToString()).Generate(request))), Alone(request));
  EXPECT_THAT(HttpGet(decode.http, "/metrics"), HasSubstr("\nkvrelay_fallbacks_total 1\n"));
  EXPECT_THAT(decode.Signal(SIGINT).err,
              AllOf(HasSubstr("request r1: computing 99 of 99 tokens here"), HasSubstr(gone)));
}

TEST(ProcessTest, InterruptingAWorkerEndsItsStreamsWithAnError) {
  WorkerProcess decode("decode");
  bool is_signalled = false;
  const absl::Status status =
      Connect(decode.grpc.ToString()).GenerateStream(Request({5}, 2000, "n: 64"), [&](const auto&) {
        if (!std::exchange(is_signalled, true)) kill(decode.child.pid(), SIGINT);
        return true;
      });
  EXPECT_THAT(status, StatusIs(absl::StatusCode::kUnavailable, "shutting down"));
  EXPECT_EQ(decode.child.Wait().exit_code, 0);
}

// Sends `signal` to the prefill worker when a middle layer of the first of many chunks arrives.
void ExpectSurvival(int signal, const char* cause) {
  // Its slowest settings, so that it is far from done when the signal comes.
  const WorkerProcess prefill("prefill", {"--prefill-chunk", "1", "--page-size", "1"});
  DecodeWorker decode({.stall_seconds = 2}, {prefill.grpc});
  decode.set_tamper([&](v1::PrefillResponse& message) {
    if (message.chunk().layer() == 1) kill(prefill.child.pid(), signal);
    return absl::OkStatus();
  });
  const v1::GenerateRequest request = Request(SomeTokens(2000));
  const v1::GenerateResponse response = decode.Generate(request);
  EXPECT_THAT(response.usage().fallback(), HasSubstr(cause));
  EXPECT_LT(response.usage().remote_tokens(), 1999);
  EXPECT_EQ(decode.stats().totals.num_handoffs, 1);
  EXPECT_EQ(TokensOf(response), Alone(request));
}

TEST(ProcessTest, APrefillWorkerKilledInMidTransferChangesNoToken) {
  ExpectSurvival(SIGKILL, "prefill worker 127.0.0.1");
}

TEST(ProcessTest, APrefillWorkerFrozenInMidTransferMeetsTheStallDeadline) {
  ExpectSurvival(SIGSTOP, "--stall-timeout");
}

TEST(ProcessTest, APrefillWorkerRestartedUnderLoadIsUsedAgain) {
  std::optional<WorkerProcess> prefill(std::in_place, "prefill");
  const Address address = prefill->grpc;
  DecodeWorker decode({}, {address});
  std::mutex mutex;
  std::set<std::string> boot_ids;
  decode.set_tamper([&](v1::PrefillResponse& message) {
    const std::lock_guard lock(mutex);
    if (message.has_hello()) boot_ids.insert(message.hello().boot_id());
    return absl::OkStatus();
  });
  ASSERT_TRUE(Heals(decode));

  const auto request = [](int i) { return Request(SomeTokens(400, i)); };
  std::vector<std::future<v1::GenerateResponse>> load;
  for (int i = 0; i < 16; ++i) load.push_back(GenerateAsync(decode.client(), request(i)));
  ASSERT_TRUE(Eventually([&] { return decode.stats().totals.num_handoffs > 2; }));
  prefill->Signal(SIGKILL);
  prefill.emplace("prefill", Words{"--listen", address.ToString(), "--http", "127.0.0.1:0"});
  for (int i = 0; i < 16; ++i) EXPECT_EQ(TokensOf(load[i].get()), Alone(request(i)));
  EXPECT_TRUE(Heals(decode));
  EXPECT_EQ(boot_ids.size(), 2);
}

TEST(ProcessTest, ALinkThatWasCutHealsWithoutARestart) {
  PrefillWorker prefill;
  Link link(prefill.address());
  DecodeWorker decode({}, {link.address()});
  ASSERT_TRUE(Heals(decode));
  link.set_cut(true);
  for (int i = 0; i < 10; ++i) {
    EXPECT_NE(decode.Generate(Request(SomeTokens(20, i))).usage().fallback(), "");
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  link.set_cut(false);
  EXPECT_TRUE(Heals(decode));
}

TEST(ProcessTest, EveryAcknowledgedChangeSurvivesAKill) {
  const TempDir folder;
  const Words flags = {"--state-dir", folder / "state"};
  const DecodeWorker steady;
  const TestSession twin(steady.client());
  // Each changes the session, or else nothing. Every other one leaves KV that must be saved.
  const auto change = [](const TestSession& session, int step) {
    if (step % 2 == 1) return session.Edit("remove { start: 1 stop: 6 }").status();
    return session.client.Generate(session.Turn(Request(SomeTokens(3, step), 3))).status();
  };
  v1::Session stored;
  std::atomic<int> num_acknowledged = 0;
  for (int life = 0, num_applied = 0; life < 6; ++life) {
    WorkerProcess worker("decode", flags);
    const Client client = Connect(worker.grpc.ToString());
    if (life == 0) {
      stored.set_id(TestSession(client).id);
      ExpectRefusal(flags, "another worker is using --state-dir");
    }
    const TestSession session(client, stored);
    while (num_applied < num_acknowledged) ASSERT_OK(change(twin, num_applied++));
    // The change in flight may have been made too.
    if (session.tokens() != twin.tokens()) {
      ASSERT_OK(change(twin, num_applied++));
    }
    ASSERT_EQ(session.tokens(), twin.tokens());
    const v1::GenerateRequest probe = Request({9}, 3, "logprobs: 2");
    EXPECT_EQ(session.Fork().Generate(probe).choices(0).DebugString(),
              twin.Fork().Generate(probe).choices(0).DebugString());

    num_acknowledged = num_applied;
    const std::jthread user([&] {
      while (change(session, num_acknowledged).ok()) ++num_acknowledged;
    });
    EXPECT_TRUE(Eventually([&] { return num_acknowledged > num_applied + life; }));
    worker.Signal(SIGKILL);
  }
}

TEST(StartUpTest, ASecondWorkerOnOnePortExits) {
  const WorkerProcess first("decode");
  ExpectRefusal({"--listen", first.grpc.ToString(), "--http", "127.0.0.1:0"}, "cannot listen");
  ExpectRefusal({"--http", first.http.ToString()}, "change --http");
}

TEST(StartUpTest, ABadFlagIsRefusedByNameFromTheEnvironmentToo) {
  ExpectRefusal({"--kv-dtype", "f8"}, "--kv-dtype: \"f8\" is not one of");
  ExpectRefusal({}, "--page-size: \"0\"", {"KVRELAY_PAGE_SIZE=0"});
  ExpectRefusal({"--kv-memory", "lots"}, "is not a size");
  ExpectRefusal({"--kv-memory", "1KiB"}, "holds no page");
  ExpectRefusal({"--prefill", "127.0.0.1:1,nowhere"}, "\"nowhere\" is not HOST:PORT");
  ExpectRefusal({"--max-context", "4096"}, "model's own limit of 2048");
}

TEST(StartUpTest, ADamagedOrUnknownModelIsRefusedByName) {
  const auto expect_refusal = [](const auto& damage, const std::string& cause) {
    const CheckpointCopy copy("llama");
    fs::copy(DataPath("tokenizers/byte_level"), copy.path());
    damage(copy);
    ExpectRefusal({"--model", copy.path()}, cause);
  };
  const std::string shard = "model-00002-of-00003.safetensors";
  expect_refusal([&](auto& copy) { fs::remove(copy / shard); }, shard);
  expect_refusal([&](auto& copy) { fs::resize_file(copy / shard, 20'000); }, shard);
  expect_refusal([](auto& copy) { copy.SetConfig(R"({"rope_scaling": {"type": "warp"}})"); },
                 "warp");
  expect_refusal([](auto& copy) { WriteFile(copy / "chat_template.jinja", "{{ x | shout }}"); },
                 "shout");
  expect_refusal(
      [](auto& copy) {
        WriteFile(
            copy / "tokenizer.json",
            absl::StrReplaceAll(Slurp(copy / "tokenizer.json"),
                                {{R"("normalizer":null)", R"("normalizer":{"type":"Odd"})"}}));
      },
      "Odd");
}

TEST(StartUpTest, ThePoolIsSizedFromTheContainersMemory) {
  const ModelInfo model{.max_context = 1 << 20,
                        .num_layers = 2,
                        .num_kv_heads = 4,
                        .head_dim = 128,
                        .weight_bytes = 1 << 30};  // a page takes 64 KiB
  WorkerOptions options{.resources = {.num_cpus = 2, .memory_bytes = int64_t{2} << 30}};
  EXPECT_EQ(SizeKvPool(options, model)->num_pages, 4096);
  options.resources.memory_bytes = 1 << 29;
  EXPECT_THAT(SizeKvPool(options, model), FailsWith("memory limit"));
  options.kv_memory_bytes = 1 << 20;
  EXPECT_EQ(SizeKvPool(options, model)->num_pages, 16);
}

TEST(StartUpTest, ADraftModelsPagesLieWhollyOnTheGpuOfASplitModel) {
  // A page of a layer takes 32 KiB, so the GPU has 96 KiB of each 192.
  const ModelInfo model{.max_context = 1 << 20,
                        .num_layers = 4,
                        .num_kv_heads = 4,
                        .head_dim = 128,
                        .split = {.num_host_layers = 3}};
  const ModelInfo draft{.num_layers = 2, .num_kv_heads = 4, .head_dim = 128};
  const DeviceMemoryUse gpu{.total = int64_t{8} << 30, .free = int64_t{8} << 30};
  WorkerOptions options;
  options.gpu_memory.size_bytes = 100 << 20;
  options.kv_memory_bytes = 150 << 20;
  EXPECT_EQ(SizeKvPool(options, model, &draft, gpu)->num_pages, 800);
  options.kv_memory_bytes = 210 << 20;
  EXPECT_THAT(SizeKvPool(options, model, &draft, gpu), FailsWith("for the KV pool"));
}

}  // namespace
}  // namespace kvrelay::test
