#include "kernels/cuda/expert_launches.h"
#include "kernels/cuda/patch.h"
#include "kernels/cuda/product_stream.h"
#include "kernels/cuda/product_tile.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kPlainRows = 8;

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
  Rows scales;
  ExpertChoices choices;
};

// A warp for each row. In each round it finds the expert that follows the last one chosen.
__global__ void Route(RoutingWork work) {
  const Routing& routing = work.choices.routing;
  const float* const scores = work.scores.row(static_cast<int>(blockIdx.x));
  LetNextKernelStart();
  AwaitEarlierKernels();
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
  const float scale = work.scales.is_absent() ? 1 : work.scales.row(0)[own.expert];
  work.choices.weights[choice] = share / total * scale;
}

// A block for each expert. Each thread takes a run of choices, and counts its own among them.
__global__ void ListChoices(ExpertChoices choices) {
  const int expert = static_cast<int>(blockIdx.x);
  const int num_choices = choices.num_rows * choices.routing.num_active;
  const int run = (num_choices + kThreads - 1) / kThreads;
  const int first = Thread() * run, end = Min(first + run, num_choices);
  LetNextKernelStart();
  AwaitEarlierKernels();
  int count = 0;
  for (int choice = first; choice < end; ++choice) count += choices.experts[choice] == expert;
  int* const counts = SharedMemory<int>();
  counts[Thread()] = count;
  SyncBlock();
  if (count == 0 && Thread() < kThreads - 1) return;

  int next = 0;
  for (int thread = 0; thread < Min(Thread(), num_choices); ++thread) next += counts[thread];
  int32_t* const list = choices.lists + int64_t{expert} * choices.num_rows;
  for (int choice = first; choice < end; ++choice) {
    if (choices.experts[choice] == expert) list[next++] = choice;
  }
  if (Thread() == kThreads - 1) choices.counts[expert] = next;
}

struct ExpertProductWork {
  ExpertChoices choices;
  Rows x;
  int choices_per_input;
  ExpertMatrices matrices;
  Rows out;

  __device__ void Write(int expert, int choice, int output, float sum) const {
    if (matrices.bias.data != nullptr) sum += matrices.bias.row(expert)[output];
    if (matrices.is_interleaved) output = output / 2 + output % 2 * (out.num_cols / 2);
    StoreOne(sum, out, choice, output);
  }
};

// For a batch of one group, in which tiles would leave most of the device idle. The grid's second
// axis is the choice, and the blocks of an expert's first choice do the work of all of them.
template <typename Slices>
__global__ void __launch_bounds__(kStreamThreads, BlocksPerProcessor<Slices>(3))
    StreamExperts(ExpertProductWork work) {
  AwaitEarlierKernels();
  const int choice = static_cast<int>(blockIdx.y), expert = work.choices.experts[choice];
  const int32_t* const list = work.choices.lists + expert * work.choices.num_rows;
  if (list[0] != choice) return;
  MultiplyStream<Slices, 1>(
      work.x, work.matrices.views[expert], work.choices.counts[expert],
      [&](int row) { return list[row] / work.choices_per_input; },
      [&](int row, int output, float sum) { work.Write(expert, list[row], output, sum); });
}

// A block computes some outputs for all of one expert's choices, a tile of them at a time.
template <typename Slices, int kRows>
__global__ void __launch_bounds__(kTileThreads, 2) MultiplyByExperts(ExpertProductWork work) {
  const int expert = static_cast<int>(blockIdx.y);
  const MatrixView& matrix = work.matrices.views[expert];  // A copy would take too many registers.
  AwaitEarlierKernels();
  const int count = work.choices.counts[expert];
  for (int first = 0; first < count; first += kRows) {
    const int32_t* const list =
        work.choices.lists + int64_t{expert} * work.choices.num_rows + first;
    MultiplyTile<Slices, kRows>(
        {work.x, matrix, Min(kRows, count - first), static_cast<int>(blockIdx.x) * kTileOutputs,
         /*first_step=*/0, work.x.num_cols / kBlockInputs},
        [&](int row) { return list[row] / work.choices_per_input; },
        [&](int row, int output, float sum) { work.Write(expert, list[row], output, sum); });
    SyncBlock();
  }
}

// The same in f32, for weights without slices. A warp computes four outputs for all of one expert's
// choices, a tile of them at a time. It reads its few weights again for each tile, from the cache.
// The grid's third axis is the part of a stacked matrix.
__global__ void __launch_bounds__(kThreads) MultiplyPlainly(ExpertProductWork work) {
  const int expert = static_cast<int>(blockIdx.y), count = work.choices.counts[expert];
  const int output = (static_cast<int>(blockIdx.x) * kWarps + Warp()) * kLoadedOutputs;
  const MatrixView* const parts = work.matrices.views + expert * work.matrices.num_parts;
  const MatrixView matrix = parts[blockIdx.z];
  if (count == 0 || output >= matrix.num_rows) return;
  int first_output = 0;
  for (unsigned part = 0; part < blockIdx.z; ++part) first_output += parts[part].num_rows;
  const int32_t* const list = work.choices.lists + int64_t{expert} * work.choices.num_rows;
  for (int first = 0; first < count; first += kPlainRows) {
    float sums[kPlainRows][kLoadedOutputs] = {};
    for (int input = Lane() * kEight; input < matrix.num_cols; input += kWarpSize * kEight) {
      Eight weights[kLoadedOutputs];
      LoadWeights(matrix, output, input, weights);
      KVRELAY_UNROLL
      for (int r = 0; r < kPlainRows; ++r) {
        if (first + r >= count) continue;
        const Eight x =
            LoadInputs(matrix, work.x.row(list[first + r] / work.choices_per_input), input);
        KVRELAY_UNROLL
        for (int o = 0; o < kLoadedOutputs; ++o) {
          sums[r][o] += Sum(EightOf([&](int i) { return x.at[i] * weights[o].at[i]; }));
        }
      }
    }
    KVRELAY_UNROLL
    for (int r = 0; r < kPlainRows; ++r) {
      if (first + r >= count) continue;
      KVRELAY_UNROLL
      for (int o = 0; o < kLoadedOutputs; ++o) {
        const float sum = WarpSum(sums[r][o]);
        if (Lane() == o && output + o < matrix.num_rows) {
          work.Write(expert, list[first + r], first_output + output + o, sum);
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

// A thread for each element.
__global__ void SumExperts(ExpertSumWork work) {
  const int row = static_cast<int>(blockIdx.x), num_active = work.choices.routing.num_active;
  const int col = static_cast<int>(blockIdx.y) * kThreads + Thread();
  LetNextKernelStart();
  AwaitEarlierKernels();
  if (col >= work.out.num_cols) return;
  float sum = 0;
  for (int choice = row * num_active; choice < (row + 1) * num_active; ++choice) {
    sum += work.choices.weights[choice] * LoadOne(work.results, choice, col);
  }
  StoreOne(sum, work.out, row, col);
}

}  // namespace

void LaunchRouting(Rows scores, Rows scales, const ExpertChoices& choices, const Stream& stream) {
  LaunchEarly(Route, {dim3(choices.num_rows), kWarpSize}, stream, {scores, scales, choices});
  LaunchEarly(ListChoices, {dim3(choices.routing.num_experts), kThreads, kThreads * sizeof(int)},
              stream, choices);
}

void LaunchExpertProducts(const ExpertChoices& choices, Rows x, const ExpertMatrices& matrices,
                          Rows out, const Stream& stream) {
  const ExpertProductWork work{choices, x, out.num_rows / x.num_rows, matrices, out};
  const int num_experts = choices.routing.num_experts;
  if (!matrices.has_slices) {
    const dim3 grid(BlocksFor(out.num_cols, kWarps * kLoadedOutputs), num_experts,
                    matrices.num_parts);
    return Launch(MultiplyPlainly, {grid, kThreads}, stream, work);
  }
  WithSlices(matrices.shape, [&]<typename Slices>(std::type_identity<Slices>) {
    if (choices.num_rows <= kGroupRows) {
      const dim3 grid(BlocksFor(out.num_cols, kBlockOutputs), out.num_rows);
      return LaunchEarly(StreamExperts<Slices>, {grid, kStreamThreads, kStreamSharedBytes}, stream,
                         work);
    }
    const dim3 grid(BlocksFor(out.num_cols, kTileOutputs), num_experts);
    // One tile should do for an expert with twice the mean of the choices.
    WithTileRows(2 * out.num_rows / num_experts, [&](auto rows) {
      LaunchEarly(MultiplyByExperts<Slices, rows()>, {grid, kTileThreads, kTileSharedBytes}, stream,
                  work);
    });
  });
}

void LaunchExpertSum(const ExpertChoices& choices, Rows results, Rows out, const Stream& stream) {
  LaunchEarly(SumExperts, {dim3(choices.num_rows, BlocksFor(out.num_cols, kThreads)), kThreads},
              stream, {choices, results, out});
}

}  // namespace kvrelay::cuda
