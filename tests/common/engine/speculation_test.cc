#include "common/runtime/speculation/look_up.h"
#include "common/runtime/speculation/speculator.h"
#include "tests/common/engine/rig.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

EngineOptions Drafting(int max_drafts) {
  return {.budget = {.max_batch = 6, .prefill_chunk = 7},
          .max_drafts = max_drafts,
          .ignores_draft_costs = true};
}

TEST(SpeculationTest, RequestsThatComeAndGoInATightPoolAllGetTheRightTokens) {
  for (const bool is_contiguous : {false, true}) {
    Rig rig(/*num_pages=*/24, nullptr, Drafting(12), {is_contiguous, /*draft_error_period=*/3});
    ExpectRightAsRequestsComeAndGo(rig);
    const EngineStats stats = rig.engine.stats();
    EXPECT_GT(stats.num_preemptions, 10);
    EXPECT_GT(stats.totals.num_accepted_tokens, stats.totals.num_generated_tokens / 4);
    EXPECT_GT(stats.totals.num_draft_tokens, stats.totals.num_accepted_tokens);
  }
}

TEST(SpeculationTest, ADraftOffTheLikeliestPathIsAcceptedAndItsKvMovedIntoPlace) {
  Rig rig(/*num_pages=*/64, nullptr, Drafting(kMaxDraftTokens), {.draft_error_period = 1});
  const Answer& answer = rig.Start(SomeTokens(5), 60);
  rig.Drain();
  ExpectRight(answer);
  EXPECT_GT(rig.engine.stats().totals.num_accepted_tokens, 20);

  // Those pages were published.
  std::vector<Token> longer = answer.prompt;
  longer.insert(longer.end(), answer.choices[0].begin(), answer.choices[0].end());
  const Answer& next = rig.Start(longer, 5);
  rig.Drain();
  ExpectRight(next);
  EXPECT_EQ(next.last.usage.num_cached_tokens, 64);
}

TEST(SpeculationTest, SampledTokensAreThoseOfAnEngineWithoutDraftsInFarFewerPasses) {
  Rig plain(/*num_pages=*/128), drafting(128, nullptr, Drafting(8), {.draft_error_period = 0});
  for (Rig* rig : {&plain, &drafting}) {
    rig->Start(SomeTokens(6), 100, 3, 0.8F);
    rig->Drain();
  }
  EXPECT_EQ(drafting.answers[0].choices, plain.answers[0].choices);
  EXPECT_NE(plain.answers[0].choices[0], plain.answers[0].choices[1]);
  EXPECT_LT(drafting.model.num_passes(), plain.model.num_passes() / 3);
}

TEST(SpeculationTest, DraftsStopShortOfTheContextAndOfTheTokenLimit) {
  EngineOptions options = Drafting(kMaxDraftTokens);
  options.max_context = 30;
  Rig rig(/*num_pages=*/64, nullptr, options, {.draft_error_period = 0});
  const Answer &limited = rig.Start(SomeTokens(3), 4), &full = rig.Start(SomeTokens(7), 100);
  rig.Drain();
  ExpectRight(limited);
  ExpectRight(full);
  EXPECT_EQ(limited.choices[0].size(), 4);
  EXPECT_EQ(full.choices[0].size(), 23);
}

// Tracks that are drafted for by look-up, on a device whose steps take what the test says.
class Bench {
 public:
  Bench(int num_tracks, std::vector<Token> tokens)
      : tracks_(num_tracks, Sequence{.tokens = tokens}) {
    for (Sequence& track : tracks_) requests_.push_back({&track, {}, 1000, 15});
  }

  std::span<const DraftTree> Plan() { return speculator_.Plan(requests_, std::ssize(tracks_)); }

  // Runs steps whose tokens `next` gives. Returns the mean drafts of a track in the second half.
  double Run(const std::function<Token(size_t index)>& next,
             const std::function<double(int num_rows)>& seconds) {
    constexpr int kSteps = 400;
    double num_drafts = 0;
    for (int step = 0; step < kSteps; ++step) {
      int num_rows = std::ssize(tracks_);
      for (auto track = tracks_.begin(); const DraftTree& tree : Plan()) {
        std::vector<Token>& tokens = (track++)->tokens;
        for (std::optional<int> node = DraftTree::kRoot; node;) {
          node = tree.Child(*node, tokens.emplace_back(next(tokens.size())));
        }
        num_rows += tree.size();
        num_drafts += step >= kSteps / 2 ? tree.size() : 0;
      }
      speculator_.costs().Observe(std::ssize(tracks_), num_rows, seconds(num_rows));
    }
    return num_drafts / (kSteps / 2.0) / std::ssize(tracks_);
  }

 private:
  Speculator speculator_{/*drafter=*/nullptr, 64, /*ignores_costs=*/false};
  std::vector<Sequence> tracks_;
  std::vector<DraftRequest> requests_;
};

Token Cycle(size_t index) { return static_cast<Token>(index % 37); }
// Full of matches, which say nothing.
Token Dice(size_t index) { return static_cast<Token>(std::mt19937(index)() % 16); }
// Four rows come almost free.
double CpuLike(int num_rows) { return std::max(0.95 + 0.05 * num_rows, 0.3 * num_rows); }
double GpuLike(int num_rows) { return 1 + 0.002 * num_rows; }

TEST(SpeculatorTest, TheTreeGrowsWithAcceptanceAndShrinksToNothingWithoutIt) {
  const auto dear = [](int num_rows) { return 0.8 + 0.2 * num_rows; };
  EXPECT_GT(Bench(1, {0}).Run(Cycle, dear), 10);
  EXPECT_LT(Bench(1, {0}).Run(Dice, dear), 0.1);
}

TEST(SpeculatorTest, ABatchThatFillsTheDeviceGetsNoDraftsAndOneThatDoesNotGetsMany) {
  const auto mostly_cycle = [](size_t index) { return Dice(index) == 0 ? 100 : Cycle(index); };
  EXPECT_GT(Bench(1, {0}).Run(mostly_cycle, CpuLike), 2);
  EXPECT_LT(Bench(16, {0}).Run(mostly_cycle, CpuLike), 0.2);
  EXPECT_GT(Bench(16, {0}).Run(mostly_cycle, GpuLike), 2);
}

TEST(SpeculatorTest, ItFindsOutThatRowsAreFreeEvenIfItsDraftsAreOftenWrong) {
  const auto half_right = [](size_t index) { return Dice(index) < 4 ? 100 + Dice(index) : 0; };
  EXPECT_GT(Bench(32, {0}).Run(half_right, GpuLike), 0.5);
}

// The passes of a draft model in 300 steps of one track, if a step of the model takes this long.
int DraftPasses(double step_seconds, int error_period) {
  Rig rig(/*num_pages=*/256, nullptr, {}, {.draft_error_period = error_period});
  Speculator speculator(
      std::make_unique<ModelDrafter>(rig.draft_model, rig.draft_store, 64, std::chrono::hours(1)),
      1,
      /*ignores_costs=*/false);
  const SamplingParams greedy{.temperature = 0};
  Sequence track{.tokens = {1}};
  const int num_warming = rig.draft_model.num_passes();
  for (const Token token : ChainModel::Continue({1}, 300)) {
    speculator.costs().Observe(1, 1, step_seconds);
    const DraftRequest request{&track, {0, &greedy, {.tokens = track.tokens}}, 1000, 4};
    speculator.Plan({&request, 1}, 1);
    track.tokens.push_back(token);
  }
  return rig.draft_model.num_passes() - num_warming;
}

TEST(ModelDrafterTest, ItRunsDeepWhenItPaysAndNotAtAllBesideAModelThatIsQuicker) {
  EXPECT_GT(DraftPasses(/*step_seconds=*/1000, /*error_period=*/0), 2 * 300);
  EXPECT_LT(DraftPasses(/*step_seconds=*/1000, /*error_period=*/1), 400);
  EXPECT_EQ(DraftPasses(/*step_seconds=*/1e-9, /*error_period=*/0), 0);
}

TEST(LookUpTest, MatchesThatGoOnDifferentlyBecomeBranchesWithTheLongestFirst) {
  Sequence track{.tokens = {1, 2, 3, 4, 10, 11, 9, 3, 4, 10, 12, 8, 4, 13, kNoToken, 1, 2, 3, 4},
                 .drafts = std::make_shared<DraftState>()};
  const DraftRequest request{&track, {}, 100, /*max_nodes=*/2};
  LookUpDrafts(request);
  const DraftTree tree = track.drafts->looked_up.tree.Likeliest(10);
  std::vector<std::pair<Token, int>> nodes;
  for (const DraftTree::Node& node : tree.nodes()) nodes.emplace_back(node.token, node.parent);
  EXPECT_THAT(nodes, ElementsAre(Pair(10, -1), Pair(11, 0), Pair(12, 0), Pair(13, -1)));
}

}  // namespace
}  // namespace kvrelay::test
