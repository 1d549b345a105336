#include "client/client.h"

#include <gtest/gtest.h>

#include "client/resumption.h"
#include "tests/client/fake_worker.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

using absl::StatusCode;

v1::GenerateRequest Prompt(const char* text) {
  v1::GenerateRequest request;
  request.set_text(text);
  return request;
}

class ClientTest : public ::testing::Test {
 protected:
  FakeWorker worker;
  Client client = *Client::Connect(worker.address());
};

TEST_F(ClientTest, AMergedStreamEqualsTheUnaryAnswer) {
  v1::GenerateRequest request = Prompt("hi");
  request.set_n(3);
  request.set_logprobs(0);
  v1::GenerateResponse merged;
  ASSERT_OK(client.GenerateStream(request, [&](const v1::GenerateStreamResponse& piece) {
    MergePiece(piece, merged);
    return true;
  }));
  const absl::StatusOr<v1::GenerateResponse> whole = client.Generate(request);
  ASSERT_OK(whole);
  EXPECT_EQ(merged.DebugString(), whole->DebugString());
}

TEST_F(ClientTest, TheCallbackCancelsAndIsNotCalledAgain) {
  v1::GenerateRequest request = Prompt("hang");
  request.set_n(3);
  int num_calls = 0;
  const absl::Status status =
      client.GenerateStream(request, [&](const auto&) { return ++num_calls < 2; });
  EXPECT_EQ(status.code(), StatusCode::kCancelled);
  EXPECT_EQ(num_calls, 2);
}

TEST_F(ClientTest, TheWorkersStatusComesThroughUnchanged) {
  EXPECT_EQ(client.Generate(Prompt("fail")).status(), absl::ResourceExhaustedError("no room"));
}

TEST_F(ClientTest, UsesTheFirstTargetThatConnects) {
  const ClosedPort closed;
  const FakeWorker later;
  const absl::StatusOr<Client> chosen =
      Client::Connect(Cat(closed.address(), ", ", worker.address(), ",", later.address()));
  ASSERT_OK(chosen);
  EXPECT_EQ(chosen->target(), worker.address());
}

TEST_F(ClientTest, CarriesMessagesAboveTheDefaultLimitOfGrpc) {
  v1::TokenizeRequest request;
  request.mutable_text()->assign(5 << 20, 'x');
  const absl::StatusOr<v1::TokenizeResponse> response = client.Tokenize(request);
  ASSERT_OK(response);
  EXPECT_EQ(response->token_ids_size(), 5 << 20);
}

TEST_F(ClientTest, ATimeoutEndsACallThatHangs) {
  const absl::StatusOr<Client> hasty =
      Client::Connect(worker.address(), {.timeout = std::chrono::milliseconds(200)});
  ASSERT_OK(hasty);
  EXPECT_THAT(hasty->Generate(Prompt("hang")), StatusIs(StatusCode::kDeadlineExceeded, "0.2 s"));
}

TEST(RetryScheduleTest, PausesGrowUntilItGivesUpAndProgressStartsItAfresh) {
  using std::chrono::milliseconds;
  const RetrySchedule::WallTime start;
  RetrySchedule retries(milliseconds(1500), /*deadline=*/start + milliseconds(1600));
  RetrySchedule::WallTime now = start;
  const auto times_of_tries = [&] {
    std::vector<int64_t> times;
    while (const auto next = retries.NextTry(now)) {
      now = *next;
      times.push_back((now - start) / milliseconds(1));
    }
    return times;
  };
  EXPECT_THAT(times_of_tries(), testing::ElementsAre(0, 10, 40, 110, 260, 570, 970, 1370));
  retries.NoteProgress();
  EXPECT_THAT(times_of_tries(), testing::ElementsAre(1370, 1380, 1410, 1480));
}

TEST(ConnectTest, ARefusalIsReportedWithoutWaitingForTheTimeout) {
  const ClosedPort closed;
  EXPECT_THAT(Client::Connect(closed.address(), {.connect_timeout = std::chrono::hours(24)}),
              StatusIs(StatusCode::kUnavailable, closed.address()));
}

TEST(ConnectTest, RefusesMalformedTargets) {
  for (const char* target :
       {"", "127.0.0.1", ":1", "127.0.0.1:0", "127.0.0.1:70000", "http://127.0.0.1:1"}) {
    EXPECT_THAT(Client::Connect(target), FailsWith("is not HOST:PORT")) << target;
  }
}

}  // namespace
}  // namespace kvrelay::test
