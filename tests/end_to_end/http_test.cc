// The HTTP tests that must pause a worker at some point. tests/decode_service/http has the rest.
#include <absl/strings/str_join.h>
#include <gmock/gmock.h>

#include "tests/end_to_end/loopback.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

// Its engine is held for as long as a gate says, so a client leaves before anything is written.
class LeavingTest : public testing::TestWithParam<bool> {
 protected:
  std::unique_ptr<OpenPost> Post(int num_prompt_tokens, int salt = 0) const {
    return std::make_unique<OpenPost>(
        server_->address(), "/v1/completions",
        Cat(R"({"max_tokens": 500, "ignore_eos": true, "stream": )", GetParam() ? "true" : "false",
            R"(, "prompt": [)", absl::StrJoin(SomeTokens(num_prompt_tokens, salt), ","), "]}"));
  }

  int64_t NumCancelled() const {
    return pair_->decode.stats().totals.outcomes.Of(absl::StatusCode::kCancelled);
  }

  // The server goes last, as in a worker's process.
  const std::unique_ptr<HttpServer> server_ =
      HttpServer::Start({"127.0.0.1", 0}, [this](const auto& exchange) {
        const std::lock_guard lock(mutex_);
        hung_up_ = exchange->hung_up();
        pair_->decode.ServeHttp(exchange);
      }).value();
  std::mutex mutex_;
  std::stop_token hung_up_;
  Gate gate_;
  const std::unique_ptr<Pair> pair_ = std::make_unique<Pair>(
      Settings{.engine = {.budget = {.prefill_chunk = 16}}}, Settings{.num_pages = 64});
};

TEST_P(LeavingTest, AClientThatLeavesWhileQueuedOrInPrefillStopsBothWorkers) {
  pair_->prefill.model().OnLayer([&](int) { gate_.Pass(); });
  std::unique_ptr<OpenPost> in_prefill = Post(1000);
  ASSERT_TRUE(gate_.IsReached());
  std::unique_ptr<OpenPost> queued = Post(1000, 1);
  ASSERT_TRUE(Eventually([&] { return pair_->decode.stats().num_queued == 1; }));
  EXPECT_EQ(pair_->decode.stats().num_queued_tokens, 2000);

  queued.reset();
  EXPECT_TRUE(Eventually([&] { return NumCancelled() == 1; }));
  in_prefill.reset();
  EXPECT_TRUE(Eventually([&] {
    return pair_->prefill.Metrics().find("\nkvrelay_handoff_failures_total 1") != std::string::npos;
  }));
  gate_.Open();
  EXPECT_TRUE(pair_->prefill.BecomesIdle());
  EXPECT_EQ(pair_->prefill.stats().totals.num_computed_tokens, 16);
  EXPECT_EQ(pair_->decode.stats().totals.num_computed_tokens, 0);
}

TEST_P(LeavingTest, AClientThatLeavesInDecodeStopsIt) {
  pair_->decode.model().OnLayer([&](int) { gate_.Pass(); });
  std::unique_ptr<OpenPost> call = Post(5);
  ASSERT_TRUE(gate_.IsReached());
  call.reset();
  ASSERT_TRUE(Eventually([&] {
    const std::lock_guard lock(mutex_);
    return hung_up_.stop_requested();
  }));
  HttpGet(server_->address(), "/v1/models");  // after which the server's thread has passed it on
  gate_.Open();
  EXPECT_TRUE(Eventually([&] { return NumCancelled() == 1; }));
  EXPECT_EQ(pair_->decode.stats().totals.num_generated_tokens, 1);
}

INSTANTIATE_TEST_SUITE_P(, LeavingTest, testing::Bool(),
                         [](const auto& test) { return test.param ? "streaming" : "whole"; });

}  // namespace
}  // namespace kvrelay::test
