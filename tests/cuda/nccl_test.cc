// Hand-offs over the stand-in for NCCL, between worker processes.
#include <grpcpp/channel.h>
#include <sys/wait.h>

#include <csignal>
#include <future>

#include "common/net/grpc_setup.h"
#include "common/transfer/grpc_transport.h"
#include "kvrelay/v1/inference.grpc.pb.h"
#include "tests/cuda/processes.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using ::testing::HasSubstr;

// A transfer is given half of this.
const Words kImpatient = {"--stall-timeout", "3"};

// A prompt that shares no page with any other number's.
v1::GenerateRequest Numbered(int number, int num_tokens = 20) {
  auto request = Parse<v1::GenerateRequest>(
      "sampling { temperature: 0 } stopping { max_tokens: 1 } logprobs: 0");
  for (int i = 0; i < num_tokens; ++i)
    request.mutable_token_ids()->add_ids(10 + (number + i * (number + 1)) % 400);
  return request;
}

// Until a fault has killed or frozen it.
void AwaitStop(const Process& process) {
  siginfo_t info{};
  ASSERT_EQ(waitid(P_PID, process.child.pid(), &info, WEXITED | WSTOPPED | WNOWAIT), 0);
}

class NcclTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!KVRELAY_HAS_NCCL) GTEST_SKIP() << "nccl.h was not found";
  }

  // Asks `decode`, and checks its answer. Returns whether a prefill worker supplied all that it
  // could.
  bool Serves(const Process& decode, int number) const {
    const v1::GenerateResponse response = decode.client.Generate(Numbered(number)).value();
    const v1::Choice expected = on_cpu_.client.Generate(Numbered(number)).value().choices(0);
    EXPECT_NEAR(response.choices(0).logprobs(0).sampled().logprob(),
                expected.logprobs(0).sampled().logprob(), 0.1);
    return response.usage().remote_tokens() == response.usage().prompt_tokens() - 1;
  }

  const Process on_cpu_{"decode", kOnCpu};
};

TEST_F(NcclTest, CarriesAllTheKvExactlyOverOneLinkAndSaysSo) {
  for (const char* dtype : {"f16", "int8"}) {
    Process prefill("prefill", 0, {"--kv-dtype", dtype});
    Process decode(
        "decode", 1,
        Behind({&prefill}, {"--page-size", "5", "--kv-dtype", dtype, "--transport", "nccl"}));
    ExpectExactKv(prefill, decode);
    ExpectClose(decode.client.Generate(Question()).value().choices(0),
                on_cpu_.client.Generate(Question()).value().choices(0));
    EXPECT_EQ(decode.Counter("nccl_bytes"), decode.client.GetCacheStats()->kv_bytes_received());
    EXPECT_EQ(decode.Counter("nccl_links"), 1);
    for (Process* worker : {&decode, &prefill})
      EXPECT_THAT(worker->Stop(), HasSubstr("the probe arrived whole"));
  }
}

TEST_F(NcclTest, ManyByManyEqualTransfersAtOnceAreNeitherSwappedNorStuck) {
  const Process first("prefill", 0), second("prefill", 1);
  const Process left("decode", 2, Behind({&first, &second})),
      right("decode", 3, Behind({&second, &first}));
  const auto count = [&](const char* name) { return left.Counter(name) + right.Counter(name); };
  int number = 0;
  ASSERT_TRUE(Eventually([&] {
    std::vector<std::future<bool>> served;
    while (served.size() < 8) {
      served.push_back(std::async(
          std::launch::async, [&, own = ++number] { return Serves(own % 2 ? left : right, own); }));
    }
    for (std::future<bool>& each : served) EXPECT_TRUE(each.get());
    return count("nccl_links") == 4 && number >= 32;
  }));
  EXPECT_GT(count("nccl_bytes"), 0);
  EXPECT_EQ(count("nccl_failures"), 0);
}

TEST_F(NcclTest, APeerThatAgreesAndNeverConnectsCostsItsLinkAndNoOther) {
  const Process prefill("prefill", 0, kImpatient);
  const Process decode("decode", 1, Behind({&prefill}));
  ASSERT_TRUE(Serves(decode, 1));

  // A caller that agrees to a transfer and then hangs up.
  const auto call = [&](const std::string& library) {
    auto transport = CallOverGrpc(ConnectToWorker(*ParseAddress(prefill.client.target())));
    const auto open =
        Parse<v1::PrefillRequest>(Cat("open { protocol_version: 1 tokens: [5, 6] link_end { "
                                      "worker_id: 'w' device_id: 'd' library: '",
                                      library, "' } }"));
    EXPECT_OK(transport->Send(open, Clock::now() + kPatience));
    return transport;
  };
  v1::PrefillResponse message;
  ASSERT_OK(call("none")->Receive(message, Clock::now() + kPatience));
  auto transport = call(message.hello().link_end().library());
  while (!message.has_link_offer())
    ASSERT_OK(transport->Receive(message, Clock::now() + kPatience));
  ASSERT_OK(transport->Send(Parse<v1::PrefillRequest>("link_answer { kind: KIND_READY }"),
                            Clock::now() + kPatience));
  EXPECT_TRUE(Serves(decode, 2));
  transport.reset();

  ASSERT_TRUE(Eventually([&] { return prefill.Counter("nccl_failures") == 1; }));
  const int64_t before = decode.Counter("nccl_bytes");
  EXPECT_TRUE(Serves(decode, 3));
  EXPECT_GT(decode.Counter("nccl_bytes"), before);
  EXPECT_EQ(decode.Counter("nccl_links"), 1);
}

TEST_F(NcclTest, AParcelThatOnlyTheSenderPostedMeetsNoLaterReceive) {
  const Process prefill("prefill", 0, kImpatient);
  const Process decode("decode", 1, Behind({&prefill}, kImpatient), "deaf");
  int number = 0;
  EXPECT_TRUE(Eventually([&] {
    EXPECT_TRUE(Serves(decode, ++number));
    return decode.Counter("nccl_bytes") > 0;
  }));
  EXPECT_EQ(decode.Counter("nccl_links"), 2);
  EXPECT_EQ(decode.Counter("nccl_failures"), 1);
}

TEST_F(NcclTest, ACancelInMidTransferLetsTheParcelEndAndKeepsTheLink) {
  const Process prefill("prefill", 0, {}, "freeze");
  const Process decode("decode", 1, Behind({&prefill}));
  const auto stub =
      v1::InferenceService::NewStub(ConnectToWorker(*ParseAddress(decode.client.target())));
  grpc::ClientContext context;
  const auto stream = stub->GenerateStream(&context, Numbered(1));
  AwaitStop(prefill);
  context.TryCancel();
  ASSERT_TRUE(Eventually([&] { return decode.client.GetCacheStats()->running_requests() == 0; }));
  kill(prefill.child.pid(), SIGCONT);

  EXPECT_TRUE(Eventually([&] { return decode.client.GetCacheStats()->in_use_pages() == 0; }));
  EXPECT_GT(decode.Counter("nccl_bytes"), 0);
  EXPECT_TRUE(Serves(decode, 2));
  EXPECT_EQ(decode.Counter("nccl_links"), 1);
  EXPECT_EQ(decode.Counter("nccl_failures") + prefill.Counter("nccl_failures"), 0);
}

TEST_F(NcclTest, OnDoubtTheHandOffEndsOverGrpcAndTheLinkIsMadeAgainLater) {
  for (const auto& [fault, cause] :
       {std::pair{"corrupt", "wrong checksum"}, {"stall", "did not end in time"}}) {
    const Process prefill("prefill", 0, kImpatient, fault);
    Process decode("decode", 1, Behind({&prefill}, kImpatient));
    ExpectExactKv(prefill, decode);
    EXPECT_EQ(decode.Counter("nccl_failures"), 1);
    int number = 0;
    EXPECT_TRUE(Eventually([&] {
      EXPECT_TRUE(Serves(decode, ++number));
      return decode.Counter("nccl_links") == 2 && decode.Counter("nccl_bytes") > 0;
    }));
    EXPECT_THAT(decode.Stop(), HasSubstr(cause));
  }
}

TEST_F(NcclTest, APeerThatDiesOrFreezesInMidTransferHoldsUpNoOtherRequest) {
  for (const char* fault : {"die", "freeze"}) {
    const Process prefill("prefill", 0, {}, fault);
    const Process decode("decode", 1,
                         {"--prefill", prefill.client.target(), "--remote-prefill-min", "10",
                          "--stall-timeout", "4"});
    std::future<bool> struck = std::async(std::launch::async, [&] { return Serves(decode, 1); });
    AwaitStop(prefill);

    ASSERT_OK(decode.client.Generate(Numbered(2, /*num_tokens=*/3)));
    EXPECT_EQ(decode.Counter("nccl_failures"), 0) << "the receive should still be waiting";
    EXPECT_FALSE(struck.get());
    EXPECT_EQ(decode.Counter("nccl_failures"), 1);
    EXPECT_THAT(decode.Get("/health"), HasSubstr(" 200 "));
  }
}

TEST_F(NcclTest, AnAbortThatSticksFailsTheHealthCheckAndNoRequest) {
  const Process prefill("prefill", 0, kImpatient, "stall");
  Process decode("decode", 1, Behind({&prefill}, kImpatient), "stuck-abort");
  EXPECT_TRUE(Serves(decode, 1));
  EXPECT_TRUE(Eventually([&] { return decode.Get("/health").find(" 503 ") != std::string::npos; }));
  EXPECT_TRUE(Serves(decode, 2));
  EXPECT_THAT(decode.Stop(), HasSubstr("has not returned"));
}

TEST_F(NcclTest, WhereNcclCannotWorkGrpcIsUsedAndTheLogSaysWhy) {
  struct Case {
    int gpu;
    const char* fault;
    const char* cause;
  };
  for (const Case& each : {Case{0, "", "same GPU"},
                           {1, "no-shm", "/dev/shm"},
                           {1, "other-version", "and this worker NCCL"},
                           {kOnCpu, "", "needs a GPU"}}) {
    const Process prefill("prefill", 0, kImpatient);
    Process decode("decode", each.gpu, Behind({&prefill}), each.fault);
    EXPECT_TRUE(Serves(decode, 1));
    EXPECT_EQ(decode.Counter("nccl_bytes"), 0);
    EXPECT_THAT(decode.Stop(), HasSubstr(each.cause));
  }
}

TEST_F(NcclTest, APeerBeyondTheCapOnLinksIsServedOverGrpc) {
  Process prefill("prefill", 0, {"--max-links", "1"});
  const Process first("decode", 1, Behind({&prefill})), second("decode", 2, Behind({&prefill}));
  EXPECT_TRUE(Serves(first, 1));
  EXPECT_TRUE(Serves(second, 2));
  EXPECT_GT(first.Counter("nccl_bytes"), 0);
  EXPECT_EQ(second.Counter("nccl_bytes"), 0);
  EXPECT_THAT(prefill.Stop(), HasSubstr("--max-links"));
}

}  // namespace
}  // namespace kvrelay::test
