#include <array>
#include <utility>

#include "common/engine/engine.h"
#include "common/runtime/model_loader.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/common/engine/dfa_grammar.h"
#include "tests/support/count_allocations.h"
#include "tests/support/files.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

TEST(AllocationTest, DecodeStepsAllocateNothingOnceTheBuffersHaveGrown) {
  const auto endless = DfaGrammar::Random(1);
  for (DfaGrammar::State& state : endless->states) {
    state.next[DfaGrammar::kEnd] = DfaGrammar::kForbidden;
  }
  for (const auto& [format, confirms] :
       {std::pair(WeightFormat::kAsStored, false), {WeightFormat::kInt4, true}}) {
    const bool needs_confirmation = confirms;
    const std::unique_ptr<Backend> backend = CreateCpuBackend({.num_threads = 2}).backend;
    const auto model = LoadModel(SourcePath("models/tiny"), *backend, {format}).value();
    const auto store = backend->CreateKvStore(model->info().Geometry(16, DType::kF16), 40);
    Engine engine(*model, *store, {});

    // The second request, which also evicts the first one's pages, is the one that counts.
    for (const int round : {0, 1}) {
      const GenerateTask task{
          .sampling = {.temperature = 2, .top_p = 0.9f, .top_k = 500, .frequency_penalty = 0.1f},
          .stop = {.max_tokens = 150},
          .num_choices = 3,
          .needs_confirmation = needs_confirmation,
          .grammar = needs_confirmation ? endless : nullptr};
      std::array<int, 3> num_tokens{};
      const auto confirm = [&](const RequestUpdate& update) {
        for (const OutputToken& token : update.tokens) {
          const int count = ++num_tokens[token.choice];
          if (needs_confirmation) engine.Confirm(update.handle, token.choice, count);
        }
      };
      ASSERT_OK(engine.Submit({.input = {SomeTokens(20, round)}, .task = task}, confirm));
      const int at_start = num_allocations;
      engine.Step();
      const int after_admission = num_allocations;
      while (engine.Step()) {
      }
      const int at_end = num_allocations;
      EXPECT_GT(after_admission, at_start) << "allocations are not being counted";
      if (round == 1) {
        EXPECT_EQ(at_end, after_admission);
      }
    }
    EXPECT_EQ(engine.stats().totals.num_generated_tokens, 2 * 3 * 150);
  }
}

}  // namespace
}  // namespace kvrelay::test
