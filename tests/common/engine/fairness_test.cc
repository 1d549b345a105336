#include <algorithm>
#include <deque>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "common/engine/kv_export.h"
#include "tests/common/engine/rig.h"

namespace kvrelay::test {
namespace {

constexpr Tenant kGreedy = 1, kModest = 2;
constexpr int kFewSteps = 3;
constexpr int kNever = 5000;  // steps

struct Ask {
  Tenant tenant = kGreedy;
  int num_prompt_tokens = 6;
  int max_tokens = 4;
  int num_choices = 1;
  std::string id;
  Urgency urgency;
};

absl::StatusOr<Answer*> Try(Rig& rig, const Ask& ask) {
  Request request = Generating(SomeTokens(ask.num_prompt_tokens, rig.answers.size()),
                               ask.max_tokens, ask.num_choices);
  request.id = ask.id;
  request.tenant = ask.tenant;
  request.urgency = ask.urgency;
  return rig.TryStart(std::move(request));
}

Answer& Start(Rig& rig, const Ask& ask) { return *Try(rig, ask).value(); }

void Step(Rig& rig, int count) {
  while (count-- > 0) rig.engine.Step();
}

int StepsToFirstToken(Rig& rig, const Ask& ask) {
  const Answer& answer = Start(rig, ask);
  int count = 0;
  for (; answer.choices[0].empty() && count < kNever; ++count) rig.engine.Step();
  return count;
}

// Fills the tenant's share of the queue with streams of 128 choices and requests of 1,024 prompts.
void Flood(Rig& rig) {
  const std::string id = Cat(rig.answers.size());
  Try(rig, {.max_tokens = 30, .num_choices = 128}).IgnoreError();
  for (int i = 0; i < 1024 && Try(rig, {.max_tokens = 30, .id = id}).ok(); ++i) {
  }
}

// Completes no import, as if the prefill worker were busy with the first for ever.
struct StalledSource final : KvSource {
  int min_tokens() const override { return 0; }
  void Fetch(KvImport import, Done) override { imports.push_back(std::move(import)); }
  std::deque<KvImport> imports;
};

TEST(FairnessTest, AShortRequestGetsItsFirstTokenInAFewStepsOfAnotherTenantsFlood) {
  for (const int num_pages : {140, 4000}) {
    Rig rig(num_pages);
    for (int round = 0; round < 4; ++round) {
      Flood(rig);
      Step(rig, 1 + 3 * round);
      Flood(rig);
      EXPECT_LE(StepsToFirstToken(rig, {.tenant = kModest}), kFewSteps) << num_pages;
    }
  }
}

TEST(FairnessTest, AShortRequestPassesTheChoicesAndPromptsOfItsOwnTenantsLargeOnes) {
  for (const int num_pages : {140, 4000}) {
    Rig rig(num_pages);
    for (int i = 0; i < 1024; ++i) Start(rig, {.max_tokens = 30, .id = "many"});
    Start(rig, {.max_tokens = 30, .num_choices = 128});
    Step(rig, 10);
    EXPECT_LE(StepsToFirstToken(rig, {}), kFewSteps) << num_pages;
    for (int i = 0; i < 3; ++i) Start(rig, {.max_tokens = 30, .num_choices = 128});
    Step(rig, 3);
    EXPECT_LE(StepsToFirstToken(rig, {.num_choices = 2}), kFewSteps) << num_pages;
  }
}

TEST(FairnessTest, TenantsGetEqualPartsOfTheBatchWhateverTheyAskFor) {
  Rig rig(/*num_pages=*/1000, nullptr, {.budget = {.max_batch = 8}});
  for (int i = 0; i < 10; ++i) Start(rig, {.max_tokens = 100, .num_choices = 16});
  Step(rig, 3);
  const Answer& modest = Start(rig, {.tenant = kModest, .max_tokens = 100, .num_choices = 16});
  Step(rig, 1 + 10);
  EXPECT_EQ(modest.last.usage.num_completion_tokens, 16 + 10 * 4);
}

TEST(FairnessTest, TenantsThatOutnumberTheBatchTakeTurns) {
  Rig rig(/*num_pages=*/100, nullptr, {.budget = {.max_batch = 2}});
  for (Tenant tenant = 1; tenant <= 5; ++tenant) Start(rig, {.tenant = tenant, .max_tokens = 50});
  Step(rig, 25);
  for (const Answer& answer : rig.answers) EXPECT_NEAR(answer.choices[0].size(), 10, 1);
}

TEST(FairnessTest, LongPromptsShareTheChunkWithAnotherTenantsAndWithShortOnes) {
  Rig rig(/*num_pages=*/1000, nullptr, {.budget = {.prefill_chunk = 16}});
  for (int i = 0; i < 3; ++i) Start(rig, {.num_prompt_tokens = 900});
  Step(rig, 2);
  EXPECT_EQ(StepsToFirstToken(rig, {.tenant = kModest, .num_prompt_tokens = 32}), 4);
  EXPECT_EQ(StepsToFirstToken(rig, {}), 1);
}

TEST(FairnessTest, OneSequenceThatFillsThePoolMakesWayForAnotherTenantsShortOne) {
  Rig rig(/*num_pages=*/64);
  const Answer& large = Start(rig, {.num_prompt_tokens = 230, .max_tokens = 26});
  Step(rig, 1);
  EXPECT_LE(StepsToFirstToken(rig, {.tenant = kModest, .num_prompt_tokens = 40}), kFewSteps);
  rig.Drain();
  ExpectRight(large);
  EXPECT_EQ(large.choices[0].size(), 26);
}

TEST(FairnessTest, ARequestThatNeedsTheWholePoolGetsItsTurnAmongAnotherTenantsEndlessOnes) {
  Rig rig(/*num_pages=*/64);
  Start(rig, {.max_tokens = 20});
  const Answer& large = Start(rig, {.tenant = kModest, .num_prompt_tokens = 250, .max_tokens = 6});
  for (int step = 0; !large.has_ended; ++step) {
    ASSERT_LT(step, 400);
    if (step % 4 == 0) Start(rig, {.max_tokens = 20});
    rig.engine.Step();
  }
  ExpectRight(large);
}

TEST(FairnessTest, APriorityOrdersOtherTenantsRequestsOnlyIfItIsGranted) {
  Rig rig(/*num_pages=*/1000, nullptr, {.budget = {.max_batch = 4}});
  Start(rig, {.max_tokens = 100, .num_choices = 8, .urgency = {kMinPriority}});
  Step(rig, 2);
  const Ask modest{.tenant = kModest, .max_tokens = 1, .urgency = {kMaxPriority}};
  EXPECT_EQ(StepsToFirstToken(rig, modest), 1);

  Start(rig, {.max_tokens = 20, .num_choices = 4, .urgency = {.granted_priority = -1}});
  Step(rig, 1);
  EXPECT_EQ(StepsToFirstToken(rig, modest), 20);
}

TEST(FairnessTest, AFullQueueRefusesOnlyTheTenantsThatFilledIt) {
  Rig rig(/*num_pages=*/100, nullptr, {.max_requests = 8, .budget = {.max_batch = 1}});
  for (const auto& [tenant, share] : {std::pair(1, 8), {2, 4}, {3, 2}, {4, 1}}) {
    const Ask ask{.tenant = static_cast<Tenant>(tenant), .urgency = {-tenant}};
    for (int i = 0; i < share; ++i) ASSERT_OK(Try(rig, ask));
    rig.engine.Step();
    EXPECT_THAT(Try(rig, ask), StatusIs(absl::StatusCode::kResourceExhausted, "--max-requests"));
    rig.answers.pop_back();
  }
  rig.Drain();
  for (const Answer& answer : rig.answers) EXPECT_OK(*answer.last.outcome);
}

TEST(FairnessTest, ARequestOfAsManyPromptsAsTheLimitGetsInBesideAnotherTenantsFullQueue) {
  Rig rig(/*num_pages=*/100, nullptr, {.max_requests = 8});
  for (int i = 0; i < 8; ++i) Start(rig, {});
  const Ask prompt{.tenant = kModest, .id = "many"};
  for (int i = 0; i < 8; ++i) EXPECT_OK(Try(rig, prompt));
  EXPECT_THAT(Try(rig, prompt), FailsWith("--max-requests"));
}

TEST(FairnessTest, AnotherTenantsBacklogDoesNotCountAgainstADeadline) {
  Rig rig(/*num_pages=*/100, nullptr, {.budget = {.max_batch = 1}});
  for (int i = 0; i < 2; ++i) Start(rig, {});
  Step(rig, 1);
  const Urgency hasty{.deadline = Clock::now()};
  EXPECT_THAT(Try(rig, {.urgency = hasty}), FailsWith("past this one's deadline"));
  EXPECT_OK(Try(rig, {.tenant = kModest, .urgency = hasty}));
}

TEST(FairnessTest, OneTenantsHandOffsDoNotHoldUpAnothers) {
  StalledSource source;
  Rig rig(/*num_pages=*/100, &source, {.budget = {.max_batch = 2}});
  for (int i = 0; i < 5; ++i) Start(rig, {});
  Step(rig, 1);
  Start(rig, {.tenant = kModest});
  Step(rig, 1);
  EXPECT_EQ(source.imports.size(), 3);
  EXPECT_EQ(source.imports.back().tenant, kModest);
  source.imports.clear();
}

TEST(FairnessTest, APrefillWorkerComputesAShortPromptInAFewStepsOfAnotherTenantsFlood) {
  Rig rig(/*num_pages=*/1000, nullptr, {.max_requests = 64, .budget = {.prefill_chunk = 16}});
  std::vector<std::unique_ptr<KvExport>> flood;
  for (int i = 0; i < 64; ++i) {
    flood.push_back(
        KvExport::Start(rig.engine, {.tokens = SomeTokens(200, i), .tenant = kGreedy}).value());
  }
  Step(rig, 2);
  const auto modest =
      KvExport::Start(rig.engine, {.tokens = SomeTokens(20, 99), .tenant = kModest}).value();
  Step(rig, kFewSteps);
  EXPECT_EQ(modest->Await(0, Clock::now()).outcome, absl::OkStatus());
}

TEST(FairnessTest, RequestsOfManyTenantsInATightPoolAllEndWithTheRightTokens) {
  for (const bool is_contiguous : {false, true}) {
    Rig rig(/*num_pages=*/16, nullptr, {.budget = {.max_batch = 3, .prefill_chunk = 7}},
            {.is_contiguous = is_contiguous});
    std::mt19937 random(3);
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    for (int i = 0; i < 300; ++i) {
      Start(rig, {.tenant = random() % 5,
                  .num_prompt_tokens = 1 + below(40),
                  .max_tokens = 1 + below(20),
                  .num_choices = 1 + below(4),
                  .id = Cat(below(3)),
                  .urgency = {.priority = below(2), .granted_priority = below(8) == 0 ? -1 : 0}});
      Step(rig, below(30));
      if (below(4) == 0) rig.answers[i - below(std::min(i + 1, 3))].cancel.request_stop();
    }
    rig.Drain();
    for (const Answer& answer : rig.answers) {
      ExpectRight(answer);
      EXPECT_TRUE(answer.last.outcome->ok() || answer.cancel.stop_requested());
    }
    EXPECT_EQ(rig.num_held_pages(), 0);
  }
}

}  // namespace
}  // namespace kvrelay::test
