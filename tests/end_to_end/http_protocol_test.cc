// What the shared HTTP code promises to a protocol, shown with one that is harder than the real
// ones.
#include <absl/strings/str_split.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "common/server/http_errors.h"
#include "decode_service/http/fields.h"
#include "decode_service/http/replies.h"
#include "decode_service/http/router.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

// A request without headers, which nobody answers.
class IdleExchange final : public HttpExchange {
 public:
  const HttpRequest& request() const override { return request_; }
  std::stop_token hung_up() const override { return {}; }
  void Reply(HttpResponse) override {}
  void Begin(HttpResponse) override {}
  void Write(std::string) override {}
  void End() override {}
  void Abort() override {}
  void Post(absl::AnyInvocable<void()>) override {}
  void PostAfter(Duration, absl::AnyInvocable<void()>) override {}
  void WhenSent(absl::AnyInvocable<void()>) override {}

 private:
  HttpRequest request_;
};

// Writes as many events for a step as its token says, and numbers them all.
class RepeatingWriter final : public http::EventWriter {
 public:
  void Note(int, GenerationUpdate&) override {}
  void Begin(http::Events& events) override { Add(2, "begin", events); }
  void Write(int, const ChoiceStep& step, http::Events& events) override {
    Add(step.token, Cat("choice", step.choice), events);
  }
  void End(http::Events& events) override { Add(2, "end", events); }
  void Fail(const HttpFailure&, http::Events&) override {}

 private:
  void Add(int count, std::string_view name, http::Events& events) {
    for (int i = 0; i < count; ++i) events.Add(name, Cat(num_events_++));
  }

  int num_events_ = 0;
};

// The events that follow `ids`, from a worker whose two choices take `steps` in this order.
std::vector<std::string> EventsAfter(const std::vector<std::string>& ids,
                                     const std::vector<ChoiceStep>& steps) {
  const OrderedJson json = {{"stream", true}, {"resumable", true}, {"resume", ids}};
  http::Fields body(json);
  http::CallPlan plan({.exchange = std::make_shared<IdleExchange>()}, body);
  GenerateRequest request{.params = {.num_choices = 2}};
  EXPECT_TRUE(plan.Prepare(request).ok());
  request.params.resumed.resize(2);

  GenerationUpdate update{.request_id = "any", .outcome = absl::OkStatus()};
  size_t counts[2] = {};
  for (const ChoiceStep& step : steps) {
    const bool is_resumed =
        counts[step.choice]++ < request.params.resumed[step.choice].tokens.size();
    (is_resumed ? update.resumed_steps : update.steps).push_back(step);
  }
  std::ranges::stable_sort(update.resumed_steps, {}, &ChoiceStep::choice);
  const auto replies = http::MakeEventStream(plan, std::make_unique<RepeatingWriter>());
  EXPECT_TRUE(replies->Add(0, std::move(update)).ok());
  return absl::StrSplit(replies->Read(SIZE_MAX).value(), "\n\n", absl::SkipEmpty());
}

TEST(HttpProtocolTest, AStreamResumesAtAnyEventWhenStepsMakeNoneOrSeveral) {
  const std::vector<ChoiceStep> steps = {{1, 0}, {0, 3}, {0, 0}, {1, 0}, {1, 2}, {0, 1}, {1, 0}};
  const std::vector<std::string> whole = EventsAfter({}, steps);
  ASSERT_EQ(whole.size(), 10U);
  EXPECT_EQ(whole[5], "id: 5,0.0,1.0,1.2\nevent: choice1\ndata: 5");
  std::vector<std::string> ids;
  for (auto next = whole.begin(); next != whole.end();) {
    ids.push_back(next->substr(4, next->find('\n') - 4));
    ++next;
    EXPECT_EQ(EventsAfter(ids, steps), std::vector(next, whole.end())) << ids.back();
  }
}

TEST(HttpProtocolTest, AnErrorShapeHoldsAtItsRootAndBelow) {
  const ErrorShape shape = [](const HttpFailure& failure) { return failure.message; };
  const http::Protocol protocols[] = {{nullptr, OpenAiError}, {nullptr, shape, "/v1/own"}};
  EXPECT_EQ(http::FindErrorShape(protocols, "/v1/own"), shape);
  EXPECT_EQ(http::FindErrorShape(protocols, "/v1/own/absent"), shape);
  EXPECT_EQ(http::FindErrorShape(protocols, "/v1/owner"), nullptr);
}

}  // namespace
}  // namespace kvrelay::test
