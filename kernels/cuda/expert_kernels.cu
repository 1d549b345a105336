#include "kernels/cuda/expert_launches.h"
#include "kernels/cuda/patch.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTileRows = 8;

static_assert(Routing::kMaxActive <= kWarpSize, "a lane holds each of a row's choices");

struct ScoredExpert {
  float score;
  int32_t expert;

  __device__ bool Precedes(ScoredExpert other) const {
    return score > other.score || (score == other.score && expert < other.expert);
  }
};

struct RoutingWork {
  Rows scores;
  ExpertChoices choices;
};

// A warp for each row. In each round it finds the expert that follows the last one chosen.
__global__ void Route(RoutingWork work) {
  const Routing& routing = work.choices.routing;
  const float* const scores = work.scores.row(static_cast<int>(blockIdx.x));
  ScoredExpert last = {INFINITY, 0}, own = {-INFINITY, 0};
  for (int round = 0; round < routing.num_active; ++round) {
    ScoredExpert best = {-INFINITY, 0};
    for (int expert = Lane(); expert < routing.num_experts; expert += kWarpSize) {
      const ScoredExpert each = {IsFinite(scores[expert]) ? scores[expert] : 0, expert};
      if (last.Precedes(each) && each.Precedes(best)) best = each;
    }
    last = WarpReduce(best, [](ScoredExpert a, ScoredExpert b) { return a.Precedes(b) ? a : b; });
    if (Lane() == round) own = last;
  }

  const float highest = WarpMax(own.score), share = expf(own.score - highest);
  float total = routing.renormalizes ? share : 0;
  for (int expert = Lane(); expert < routing.num_experts; expert += kWarpSize) {
    if (!routing.renormalizes) total += expf(scores[expert] - highest);
    if (!IsFinite(scores[expert])) total = NAN;
  }
  total = WarpSum(total);
  if (Lane() >= routing.num_active) return;
  const int choice = static_cast<int>(blockIdx.x) * routing.num_active + Lane();
  work.choices.experts[choice] = own.expert;
  work.choices.weights[choice] = share / total;
}

__device__ int CountBits(uint32_t bits) {
  int count = 0;
  for (; bits != 0; bits &= bits - 1) ++count;
  return count;
}

// A warp for each expert.
__global__ void ListChoices(ExpertChoices choices) {
  const int expert = static_cast<int>(blockIdx.x);
  const int num_choices = choices.num_rows * choices.routing.num_active;
  int32_t* const list = choices.lists + int64_t{expert} * choices.num_rows;
  int count = 0;
  for (int first = 0; first < num_choices; first += kWarpSize) {
    const int choice = first + Lane();
    const bool is_own = choice < num_choices && choices.experts[choice] == expert;
    const uint32_t lanes = WarpSum(is_own ? 1U << Lane() : 0U);
    if (is_own) list[count + CountBits(lanes & ((1U << Lane()) - 1))] = choice;
    count += CountBits(lanes);
  }
  if (Lane() == 0) choices.counts[expert] = count;
}

struct ExpertProductWork {
  ExpertChoices choices;
  Rows x;
  int choices_per_input;
  const MatrixView* matrices;
  Rows out;
};

// A warp computes four outputs for all of one expert's choices, a tile of them at a time. It reads
// its few weights again for each tile, from the cache.
__global__ void __launch_bounds__(kThreads) MultiplyByExperts(ExpertProductWork work) {
  const int expert = static_cast<int>(blockIdx.y), count = work.choices.counts[expert];
  const int output = (static_cast<int>(blockIdx.x) * kWarps + Warp()) * kPatchOutputs;
  if (count == 0 || output >= work.out.num_cols) return;
  const MatrixView matrix = work.matrices[expert];
  const int32_t* const list = work.choices.lists + int64_t{expert} * work.choices.num_rows;
  for (int first = 0; first < count; first += kTileRows) {
    float sums[kTileRows][kPatchOutputs] = {};
    for (int input = Lane() * kEight; input < matrix.num_cols; input += kWarpSize * kEight) {
      Eight weights[kPatchOutputs];
      LoadWeights(matrix, output, input, weights);
      KVRELAY_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        if (first + r >= count) continue;
        const Eight x = LoadEight(work.x.row(list[first + r] / work.choices_per_input) + input,
                                  matrix.num_cols - input);
        KVRELAY_UNROLL
        for (int o = 0; o < kPatchOutputs; ++o) {
          sums[r][o] += Sum(EightOf([&](int i) { return x.at[i] * weights[o].at[i]; }));
        }
      }
    }
    KVRELAY_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      if (first + r >= count) continue;
      KVRELAY_UNROLL
      for (int o = 0; o < kPatchOutputs; ++o) {
        const float sum = WarpSum(sums[r][o]);
        if (Lane() == o && output + o < matrix.num_rows) {
          work.out.row(list[first + r])[output + o] = sum;
        }
      }
    }
  }
}

struct ExpertSumWork {
  ExpertChoices choices;
  Rows results;
  Rows out;
};

// A block for each row.
__global__ void SumExperts(ExpertSumWork work) {
  const int row = static_cast<int>(blockIdx.x), num_active = work.choices.routing.num_active;
  for (int col = Thread(); col < work.out.num_cols; col += kThreads) {
    float sum = 0;
    for (int choice = row * num_active; choice < (row + 1) * num_active; ++choice) {
      sum += work.choices.weights[choice] * work.results.row(choice)[col];
    }
    work.out.row(row)[col] = sum;
  }
}

}  // namespace

void LaunchRouting(Rows scores, const ExpertChoices& choices, const Stream& stream) {
  Launch(Route, {dim3(choices.num_rows), kWarpSize}, stream, {scores, choices});
  Launch(ListChoices, {dim3(choices.routing.num_experts), kWarpSize}, stream, choices);
}

void LaunchExpertProducts(const ExpertChoices& choices, Rows x, const MatrixView* matrices,
                          Rows out, const Stream& stream) {
  const dim3 grid(BlocksFor(out.num_cols, kWarps * kPatchOutputs), choices.routing.num_experts);
  Launch(MultiplyByExperts, {grid, kThreads}, stream,
         {choices, x, out.num_rows / x.num_rows, matrices, out});
}

void LaunchExpertSum(const ExpertChoices& choices, Rows results, Rows out, const Stream& stream) {
  Launch(SumExperts, {dim3(choices.num_rows), kThreads}, stream, {choices, results, out});
}

}  // namespace kvrelay::cuda
