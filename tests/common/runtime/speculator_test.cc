#include "common/runtime/speculation/speculator.h"

#include <gmock/gmock.h>

#include <functional>
#include <random>

#include "common/runtime/speculation/grammar_cursor.h"
#include "common/runtime/speculation/look_up.h"
#include "kernels/reference/reference_backend.h"
#include "tests/common/engine/chain_model.h"
#include "tests/common/engine/dfa_grammar.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

DraftRequest RequestFor(DraftId id, std::span<const Token> tokens, int max_nodes) {
  static const SamplingParams greedy{.temperature = 0};
  return {.id = id,
          .sample = {.params = &greedy, .point = {.tokens = tokens}},
          .max_tokens_after = 1000,
          .max_nodes = max_nodes};
}

// Sequences that are drafted for by look-up, on a device whose steps take what the test says.
class Bench {
 public:
  Bench(int num_sequences, const std::vector<Token>& tokens) : sequences_(num_sequences, tokens) {}

  std::span<const DraftTree> Plan() {
    std::vector<DraftRequest> requests;
    for (const auto& tokens : sequences_)
      requests.push_back(RequestFor(requests.size() + 1, tokens, 15));
    return speculator_.Plan(requests, std::ssize(sequences_));
  }

  // Runs steps whose tokens `next` gives. Returns the mean drafts of a sequence in the second half.
  double Run(const std::function<Token(size_t index)>& next,
             const std::function<double(int num_rows)>& seconds) {
    constexpr int kSteps = 400;
    double num_drafts = 0;
    for (int step = 0; step < kSteps; ++step) {
      int num_rows = std::ssize(sequences_);
      for (auto sequence = sequences_.begin(); const DraftTree& tree : Plan()) {
        std::vector<Token>& tokens = *sequence++;
        for (std::optional<int> node = DraftTree::kRoot; node;) {
          node = tree.Child(*node, tokens.emplace_back(next(tokens.size())));
        }
        num_rows += tree.size();
        num_drafts += step >= kSteps / 2 ? tree.size() : 0;
      }
      speculator_.costs().Observe(std::ssize(sequences_), num_rows, seconds(num_rows));
    }
    return num_drafts / (kSteps / 2.0) / std::ssize(sequences_);
  }

 private:
  Speculator speculator_{/*drafter=*/nullptr, 64, /*ignores_costs=*/false};
  std::vector<std::vector<Token>> sequences_;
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

// The passes of a draft model in 300 steps of one sequence, if a step of the model takes this long.
int DraftPasses(double step_seconds, int error_period) {
  ChainModel model(error_period);
  const auto backend = CreateReferenceBackend();
  const auto store = backend->CreateKvStore(model.info().Geometry(4, DType::kF32), 256);
  Speculator speculator(std::make_unique<ModelDrafter>(model, *store, 64, std::chrono::hours(1)), 1,
                        /*ignores_costs=*/false);
  std::vector<Token> tokens = {1};
  const int num_warming = model.num_passes();
  for (const Token token : ChainModel::Continue({1}, 300)) {
    speculator.costs().Observe(1, 1, step_seconds);
    const DraftRequest request = RequestFor(1, tokens, /*max_nodes=*/4);
    speculator.Plan({&request, 1}, 1);
    tokens.push_back(token);
  }
  return model.num_passes() - num_warming;
}

TEST(ModelDrafterTest, ItRunsDeepWhenItPaysAndNotAtAllBesideAModelThatIsQuicker) {
  EXPECT_GT(DraftPasses(/*step_seconds=*/1000, /*error_period=*/0), 2 * 300);
  EXPECT_LT(DraftPasses(/*step_seconds=*/1000, /*error_period=*/1), 400);
  EXPECT_EQ(DraftPasses(/*step_seconds=*/1e-9, /*error_period=*/0), 0);
}

TEST(SpeculatorTest, ForcedTextComesFirstAndDraftsThatTheGrammarForbidsAreLeftOut) {
  // The grammar guesses 7, and also allows 5 6. Look-up finds 5 6 8, and 9.
  const auto grammar = DfaGrammar::Spelling({5, 6, 10});
  for (DfaGrammar::State& state : grammar->states) state.guess.reset();
  grammar->states[0].next[7] = 3;
  grammar->states[0].guess = 7;
  const std::vector<Token> tokens = {4, 9, 0, 1, 2, 3, 4, 5, 6, 8, 0, 1, 2, 3, 4};
  GrammarCursor cursor(grammar, ChainModel::kVocabSize);
  DraftRequest request = RequestFor(1, tokens, /*max_nodes=*/8);
  request.grammar = &cursor;
  request.sample.point.allowed = cursor.Mask();

  Speculator speculator(/*drafter=*/nullptr, 1, /*ignores_costs=*/true);
  std::vector<std::pair<Token, int>> nodes;
  for (const DraftTree::Node& node : speculator.Plan({&request, 1}, 1).front().nodes()) {
    nodes.emplace_back(node.token, node.parent);
  }
  EXPECT_THAT(nodes, ElementsAre(Pair(7, -1), Pair(5, -1), Pair(6, 1)));
  EXPECT_TRUE(cursor.Append(5)) << "the cursor has been moved";
}

TEST(LookUpTest, MatchesThatGoOnDifferentlyBecomeBranchesWithTheLongestFirst) {
  const std::vector<Token> tokens = {1,  2, 3, 4,  10,       11, 9, 3, 4, 10,
                                     12, 8, 4, 13, kNoToken, 1,  2, 3, 4};
  DraftState state;
  LookUpDrafts(RequestFor(1, tokens, /*max_nodes=*/2), state);
  const DraftTree tree = state.looked_up.tree.Likeliest(10);
  std::vector<std::pair<Token, int>> nodes;
  for (const DraftTree::Node& node : tree.nodes()) nodes.emplace_back(node.token, node.parent);
  EXPECT_THAT(nodes, ElementsAre(Pair(10, -1), Pair(11, 0), Pair(12, 0), Pair(13, -1)));
}

}  // namespace
}  // namespace kvrelay::test
