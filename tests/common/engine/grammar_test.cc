#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "kernels/host_sampler.h"
#include "tests/common/engine/dfa_grammar.h"
#include "tests/common/engine/rig.h"
#include "tests/common/engine/scheduler_rig.h"

namespace kvrelay::test {
namespace {

constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;

// An engine without drafts, one with look-up alone, and one with a draft model too.
enum class Drafts { kNone, kLookUp, kModel };
constexpr std::array kAllDrafts = {Drafts::kNone, Drafts::kLookUp, Drafts::kModel};

Rig RigWith(Drafts drafts, int num_pages = 64, int draft_error_period = 3) {
  return Rig(
      num_pages, nullptr,
      {.budget = {.max_batch = 6, .prefill_chunk = 7},
       .max_drafts = drafts == Drafts::kNone ? 0 : 8,
       .ignores_draft_costs = true,
       .overlaps = drafts != Drafts::kModel},
      drafts == Drafts::kModel ? RigExtras{.draft_error_period = draft_error_period} : RigExtras{});
}

Request Constrained(std::shared_ptr<const Grammar> grammar, int max_tokens, int num_choices = 1) {
  Request request = Generating(SomeTokens(5), max_tokens, num_choices);
  TaskOf(request).grammar = std::move(grammar);
  TaskOf(request).stop.tokens = {DfaGrammar::kEnd};
  return request;
}

// What a choice must generate, worked out with no engine, matcher or mask: forbidden tokens are
// banned instead.
std::vector<Token> ExpectedOutput(const Request& request, int choice) {
  const GenerateTask& task = *request.generate();
  const auto* const grammar = static_cast<const DfaGrammar*>(task.grammar.get());
  std::vector<Token> tokens = request.input.tokens, output;
  HostSampler sampler;
  while (output.empty() || task.stop.Check(output) == FinishReason::kNone) {
    std::vector<float> logits(ChainModel::kVocabSize);
    logits[ChainModel::Continue(tokens, 1).front()] = 5;
    std::vector<Token> banned;
    if (std::ssize(output) < task.stop.min_tokens) banned = task.stop.tokens;
    if (grammar) {
      const int* const next = grammar->states[grammar->StateAfter(output)].next.data();
      for (Token token = 0; token < ChainModel::kVocabSize; ++token) {
        if (next[token] == DfaGrammar::kForbidden) banned.push_back(token);
      }
    }
    const int num_prompt_tokens = std::ssize(request.input.tokens);
    tokens.push_back(
        *sampler.Pick(logits, task.sampling, {choice, tokens, num_prompt_tokens, banned}));
    output.push_back(tokens.back());
  }
  return output;
}

// Most have a grammar, and some resume each choice from a random part of its output.
Request RandomRequest(std::mt19937& random) {
  const auto grammar = random() % 5 == 0 ? nullptr : DfaGrammar::Random(random() % 1000);
  const int max_tokens = 1 + random() % 25;
  Request request = Constrained(grammar, max_tokens, 1 + random() % 3);
  request.input.tokens = SomeTokens(1 + random() % 20);
  GenerateTask& task = TaskOf(request);
  task.stop.min_tokens = random() % max_tokens;
  task.sampling = {.temperature = random() % 2 == 0 ? 0 : 0.8F,
                   .top_k = random() % 2 == 0 ? 0 : 2,
                   .presence_penalty = random() % 2 == 0 ? 0 : 0.5F,
                   .seed = random()};
  if (random() % 4 == 0) task.sampling.logit_bias = {{DfaGrammar::kEnd, 100}};
  if (random() % 3 != 0) return request;
  for (int choice = 0; choice < task.num_choices; ++choice) {
    std::vector<Token> tokens = ExpectedOutput(request, choice);
    const size_t size =
        std::array{size_t{0}, random() % tokens.size(), tokens.size()}[random() % 3];
    const bool has_finished = size == tokens.size();
    tokens.resize(size);
    task.resumed.push_back({tokens, has_finished});
  }
  return request;
}

TEST(EngineGrammarTest, RequestsThatComeAndGoInATightPoolAllGetTheRightTokens) {
  std::mt19937 random(5);
  std::vector<Request> requests;
  std::vector<std::vector<std::vector<Token>>> expected;
  for (int i = 0; i < 120; ++i) {
    const GenerateTask& task = TaskOf(requests.emplace_back(RandomRequest(random)));
    auto& choices = expected.emplace_back();
    for (int choice = 0; choice < task.num_choices; ++choice) {
      const std::vector<Token> output = ExpectedOutput(requests.back(), choice);
      const int num_resumed = task.resumed.empty() ? 0 : std::ssize(task.resumed[choice].tokens);
      choices.emplace_back(output.begin() + num_resumed, output.end());
    }
  }
  for (const Drafts drafts : kAllDrafts) {
    Rig rig = RigWith(drafts, /*num_pages=*/16);
    for (const Request& request : requests) {
      rig.Start(request);
      for (int steps = random() % 8; steps > 0; --steps) rig.engine.Step();
    }
    rig.Drain();
    for (size_t i = 0; i < requests.size(); ++i) {
      EXPECT_EQ(rig.answers[i].last.outcome, absl::OkStatus()) << i;
      EXPECT_EQ(rig.answers[i].choices, expected[i]) << i;
    }
    const EngineStats stats = rig.engine.stats();
    EXPECT_GT(stats.num_preemptions, 10);
    EXPECT_EQ(stats.totals.num_accepted_tokens > 200, drafts != Drafts::kNone);
    EXPECT_EQ(rig.num_held_pages(), 0);
  }
}

TEST(EngineGrammarTest, ASnapshotThatIsStoppedLateHoldsTheRightTokens) {
  for (const Drafts drafts : kAllDrafts) {
    for (const int stop_at : {1, 4, 11}) {
      Rig rig = RigWith(drafts);
      Request request = Constrained(DfaGrammar::Random(stop_at), 20);
      request.keep = Keep::kSnapshot;
      TaskOf(request).needs_confirmation = true;
      TaskOf(request).stop.min_tokens = 20;
      Answer& answer = rig.Start(request);
      rig.Drain();
      rig.engine.StopAt(answer.last.handle, 0, stop_at);
      rig.Drain();

      std::vector<Token> expected = request.input.tokens;
      const std::vector<Token> output = ExpectedOutput(request, 0);
      expected.insert(expected.end(), output.begin(), output.begin() + stop_at);
      ASSERT_TRUE(answer.last.kept);
      EXPECT_EQ(answer.last.kept->snapshot.tokens, expected);
      answer.last.kept.reset();
    }
  }
}

TEST(EngineGrammarTest, AWindowedChoiceKeepsItsPlaceInTheGrammarUntilItFinishesEarly) {
  const auto grammar = DfaGrammar::Random(7);
  Request request = Constrained(grammar, 900);
  request.window = Window{1, 2, kPageSize};
  TaskOf(request).stop.min_tokens = 900;
  std::vector<std::vector<Token>> outputs;
  for (const Drafts drafts : kAllDrafts) {
    Rig rig = RigWith(drafts);
    const Answer& answer = rig.Start(request);
    while (answer.choices[0].size() < 80 && rig.engine.Step()) {
    }
    const size_t num_tokens = answer.choices[0].size();
    rig.engine.FinishEarly(answer.last.handle);
    rig.Drain();
    EXPECT_EQ(answer.last.outcome, absl::OkStatus());
    EXPECT_EQ(answer.choices[0].size(), num_tokens + 1);
    EXPECT_NE(grammar->StateAfter(answer.choices[0]), DfaGrammar::kForbidden);
    outputs.emplace_back(answer.choices[0]).resize(80);
  }
  EXPECT_THAT(outputs, testing::Each(outputs.front()));
}

TEST(EngineGrammarTest, ForcedTextIsDraftedAndEachTokenCostsOneMask) {
  std::vector<Token> text(46);
  std::iota(text.begin(), text.end(), 200);
  for (const Drafts drafts : {Drafts::kNone, Drafts::kLookUp}) {
    const auto grammar = DfaGrammar::Spelling(text);
    Rig rig = RigWith(drafts);
    const Answer& answer = rig.Start(Constrained(grammar, std::ssize(text)));
    rig.Drain();
    EXPECT_EQ(answer.choices[0], text);
    EXPECT_EQ(rig.model.num_passes(), drafts == Drafts::kNone ? 46 : 1 + 45 / 9);
    EXPECT_EQ(grammar->num_masks, 46);
  }
}

TEST(EngineGrammarTest, ADraftModelThatIsTheModelItselfIsRightBecauseItSamplesUnderTheMask) {
  const auto grammar = DfaGrammar::Random(3);
  for (DfaGrammar::State& state : grammar->states) state.guess.reset();
  Rig rig = RigWith(Drafts::kModel, /*num_pages=*/64, /*draft_error_period=*/0);
  Request request = Constrained(grammar, 60);
  TaskOf(request).sampling.temperature = 1;
  TaskOf(request).stop.min_tokens = 60;
  const Answer& answer = rig.Start(request);
  rig.Drain();
  EXPECT_EQ(answer.choices[0], ExpectedOutput(request, 0));
  EXPECT_GT(answer.last.usage.num_accepted_draft_tokens, 35);
}

TEST(EngineGrammarTest, ADeadEndFailsOnlyItsOwnRequestAndNamesTheCause) {
  for (const Drafts drafts : kAllDrafts) {
    Rig rig = RigWith(drafts);
    Request too_short = Constrained(DfaGrammar::Spelling({1, 2, 3, DfaGrammar::kEnd}), 20, 2);
    TaskOf(too_short).stop.min_tokens = 4;
    const Answer& banned = rig.Start(too_short);
    const Answer& empty = rig.Start(Constrained(DfaGrammar::Spelling({}), 20, 2));
    const Answer& stuck = rig.Start(Constrained(DfaGrammar::Spelling({1, 2, 3}), 20));
    const Answer& other = rig.Start(SomeTokens(5), 20);
    rig.Drain();
    EXPECT_THAT(*banned.last.outcome, StatusIs(kInvalid, "lower min_tokens"));
    EXPECT_THAT(*empty.last.outcome, StatusIs(kInvalid, "after 0 tokens of output"));
    EXPECT_THAT(*stuck.last.outcome, StatusIs(kInvalid, "the grammar allows no token"));
    EXPECT_THAT(stuck.choices[0], testing::ElementsAre(1, 2, 3));
    EXPECT_EQ(other.choices[0], ChainModel::Continue(other.prompt, 20));
    EXPECT_EQ(rig.num_held_pages(), 0);
  }
}

TEST(EngineGrammarTest, ADeadEndWaitsForACallerWhoMayStopShortOfIt) {
  for (const Drafts drafts : kAllDrafts) {
    Rig rig = RigWith(drafts);
    Request request = Constrained(DfaGrammar::Spelling({1, 2, 3}), 20);
    request.keep = Keep::kSnapshot;
    TaskOf(request).needs_confirmation = true;
    Answer &stopped = rig.Start(request), &confirmed = rig.Start(request);
    rig.Drain();
    EXPECT_FALSE(stopped.has_ended || confirmed.has_ended);
    rig.engine.StopAt(stopped.last.handle, 0, 3);
    rig.engine.Confirm(confirmed.last.handle, 0, 3);
    rig.Drain();
    EXPECT_THAT(*confirmed.last.outcome, StatusIs(kInvalid, "the grammar allows no token"));
    ASSERT_TRUE(stopped.last.kept);
    EXPECT_EQ(stopped.last.kept->snapshot.size(), 5 + 3);
    stopped.last.kept.reset();
  }
}

TEST(EngineGrammarTest, LogitsThatAreNotFiniteAreNotBlamedOnTheGrammar) {
  SchedulerRig rig;
  const auto grammar = DfaGrammar::Spelling({1});
  std::vector<GrammarCursor> cursors;
  cursors.emplace_back(grammar, ChainModel::kVocabSize);
  rig.scheduler.Add(1, Constrained(grammar, 5), std::move(cursors));
  rig.are_logits_finite = false;
  rig.Step();
  EXPECT_THAT(*rig.callers[1].last.outcome, FailsWith("not finite"));
}

TEST(EngineGrammarTest, ResumedTokensThatTheGrammarForbidsAreRefused) {
  Rig rig = RigWith(Drafts::kNone);
  Request request = Constrained(DfaGrammar::Spelling({1, 2, 3}), 3, 2);
  TaskOf(request).resumed = {{{1, 2}}, {{1, 3}}};
  EXPECT_THAT(rig.TryStart(request), StatusIs(kInvalid, "token id 3 at index 1 of choice 1"));
}

TEST(EngineGrammarTest, AMatcherThatContradictsItsMaskFailsOnlyItsOwnRequest) {
  for (const Drafts drafts : kAllDrafts) {
    for (const Token token : {1, 3}) {
      const auto grammar = DfaGrammar::Spelling({1, 2, 3, 4});
      grammar->wrongly_rejected = token;
      Rig rig = RigWith(drafts);
      const Answer& broken = rig.Start(Constrained(grammar, 4, 3));
      const Answer& other = rig.Start(SomeTokens(5), 20);
      rig.Drain();
      EXPECT_THAT(*broken.last.outcome, StatusIs(absl::StatusCode::kInternal, "its own mask"));
      EXPECT_EQ(other.choices[0], ChainModel::Continue(other.prompt, 20));
      EXPECT_EQ(rig.num_held_pages(), 0);
    }
  }
}

TEST(EngineGrammarTest, ASlowGrammarFailsOnlyItsOwnRequest) {
  const auto grammar = DfaGrammar::Spelling({1, 2, 3, 4});
  grammar->slow_state = 2;
  Rig rig(64);
  const Answer& slow = rig.Start(Constrained(grammar, 4, 3));
  const Answer& other = rig.Start(SomeTokens(5), 20);
  rig.Drain();
  EXPECT_THAT(*slow.last.outcome, StatusIs(absl::StatusCode::kInvalidArgument, "too slow"));
  EXPECT_EQ(other.choices[0], ChainModel::Continue(other.prompt, 20));
  EXPECT_EQ(rig.num_held_pages(), 0);
}

}  // namespace
}  // namespace kvrelay::test
