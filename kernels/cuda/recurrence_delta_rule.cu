// The update of a Recurrence's states. A block takes a strip of columns of one head's matrix
// through one sequence's runs, and holds it in registers while a run's tokens pass.
#include "kernels/cuda/elements.h"
#include "kernels/cuda/recurrence_launches.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kPieceFloats = kAccessBytes / sizeof(float);
constexpr int kLanePieces = 8;  // Of a column, in each lane's registers.
constexpr int kTileTokens = 8;  // They are fetched together, while the tile before is at work.

using Four = Pack<float, kPieceFloats>;

// kColumnLanes neighbouring lanes share a column, and take its pieces in turn.
template <int kColumnLanes>
struct Strip {
  static constexpr int kColumns = kThreads / kColumnLanes;
  static constexpr int kKeyRoom = kColumnLanes * kLanePieces * kPieceFloats;

  // What a strip needs of one token, in shared memory.
  struct Token {
    float query[kKeyRoom];
    float key[kKeyRoom];
    float values[kColumns];
    float gates[TokenLayout::kGateRoom];
  };
  using Tile = Token[kTileTokens];

  static __device__ int Head() { return static_cast<int>(blockIdx.y); }
  static __device__ int FirstColumn() { return static_cast<int>(blockIdx.z) * kColumns; }
  static __device__ int Column() { return FirstColumn() + Thread() / kColumnLanes; }
  // The row of the matrix at which a piece of this lane starts.
  static __device__ int RowOf(int piece) {
    return (piece * kColumnLanes + Thread() % kColumnLanes) * kPieceFloats;
  }

  static __device__ float* ColumnIn(const RecurrenceView& view, StateId state) {
    const RecurrentShape& shape = view.shape;
    return view.StateOf(state) + shape.conv_floats() + Head() * shape.key_dim * shape.value_dim +
           Column();
  }

  __device__ void LoadFrom(const RecurrenceView& view, StateId state) {
    const bool exists = state != kNoState && Column() < view.shape.value_dim;
    const float* const column = ColumnIn(view, Max(state, 0));
    KVRELAY_UNROLL
    for (int i = 0; i < kLanePieces * kPieceFloats; ++i) {
      const int k = RowOf(i / kPieceFloats) + i % kPieceFloats;
      elements[i] = exists && k < view.shape.key_dim ? column[k * view.shape.value_dim] : 0;
    }
  }

  __device__ void StoreTo(const RecurrenceView& view, StateId state) const {
    if (Column() >= view.shape.value_dim) return;
    float* const column = ColumnIn(view, state);
    KVRELAY_UNROLL
    for (int i = 0; i < kLanePieces * kPieceFloats; ++i) {
      const int k = RowOf(i / kPieceFloats) + i % kPieceFloats;
      if (k < view.shape.key_dim) column[k * view.shape.value_dim] = elements[i];
    }
  }

  // Starts to copy the tokens from `first_row` on, and before `end_row`, as one group.
  static __device__ void Fetch(const RecurrenceView& view, int first_row, int end_row, Tile& tile) {
    constexpr int kTokenFloats = sizeof(Token) / sizeof(float);
    const TokenLayout& layout = view.layout;
    const int key_head = Head() / (view.shape.num_heads / layout.num_key_heads);
    const int num_floats = Min(kTileTokens, end_row - first_row) * kTokenFloats;
    for (int i = Thread() * kPieceFloats; i < num_floats; i += kThreads * kPieceFloats) {
      const int at = i % kTokenFloats, value = at - 2 * kKeyRoom;
      int source = layout.QueryAt(key_head) + at;
      if (at >= kKeyRoom) source = layout.KeyAt(key_head) + at - kKeyRoom;
      if (value >= 0) source = layout.ValuesAt(Head()) + FirstColumn() + value;
      if (value >= kColumns) source = layout.GatesAt(Head());
      CopyAsync(reinterpret_cast<float*>(tile) + i,
                view.tokens + int64_t{first_row + i / kTokenFloats} * layout.num_floats + source);
    }
    CommitCopies();
  }

  // The product of this lane's column and `vector`.
  __device__ float Dot(const float* vector) const {
    Four sums = {};
    KVRELAY_UNROLL
    for (int piece = 0; piece < kLanePieces; ++piece) {
      const auto four = Load<Four>(vector + RowOf(piece));
      KVRELAY_UNROLL
      for (int i = 0; i < kPieceFloats; ++i) {
        sums.at[i] = fmaf(elements[piece * kPieceFloats + i], four.at[i], sums.at[i]);
      }
    }
    return WarpSum((sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]), kColumnLanes);
  }

  // Returns the token's output in this lane's column. Every fused multiply-add is spelt out, so
  // that a token gets the same bits wherever the compiler puts it in an unrolled loop.
  __device__ float Apply(const Token& token) {
    const float strength = token.gates[0], decay = token.gates[1];
    const float change =
        strength * fmaf(-decay, Dot(token.key), token.values[Thread() / kColumnLanes]);
    KVRELAY_UNROLL
    for (int piece = 0; piece < kLanePieces; ++piece) {
      const auto key = Load<Four>(token.key + RowOf(piece));
      KVRELAY_UNROLL
      for (int i = 0; i < kPieceFloats; ++i) {
        float& element = elements[piece * kPieceFloats + i];
        element = fmaf(key.at[i], change, decay * element);
      }
    }
    return Dot(token.query);
  }

  __device__ void Advance(const RecurrenceView& view, const StateRun& run) {
    Tile* const tiles = SharedMemory<Tile>();
    const int end_row = run.first_row + run.num_rows;
    const bool writes = Thread() % kColumnLanes == 0 && Column() < view.shape.value_dim;
    Fetch(view, run.first_row, end_row, tiles[0]);
    LoadFrom(view, run.from);
    for (int first = run.first_row, turn = 0; first < end_row; first += kTileTokens, turn ^= 1) {
      Fetch(view, first + kTileTokens, end_row, tiles[turn ^ 1]);
      AwaitCopies<1>();
      SyncBlock();
      for (int row = first; row < Min(first + kTileTokens, end_row); ++row) {
        const float out = Apply(tiles[turn][row - first]);
        if (writes) view.out.row(row)[Head() * view.shape.value_dim + Column()] = out;
      }
      SyncBlock();
    }
    StoreTo(view, run.to);
  }

  float elements[kLanePieces * kPieceFloats];
};

// Writes the convolution's latest inputs to the run's state. A thread keeps its channels from run
// to run. Inputs only move towards the oldest row, so a run in place overwrites none too early.
__device__ void KeepInputs(const RecurrenceView& view, const StateRun& run, int thread,
                           int num_threads) {
  const int num_past = view.shape.num_conv_rows, num_channels = view.shape.num_channels;
  for (int channel = thread; channel < num_channels; channel += num_threads) {
    for (int i = 0; i < num_past; ++i) {
      const int source = i + run.num_rows;  // Among the old state's rows and then the run's.
      float input = 0;
      if (source >= num_past) {
        input = LoadOne(view.channels, run.first_row + source - num_past, channel);
      } else if (run.from != kNoState) {
        input = view.StateOf(run.from)[source * num_channels + channel];
      }
      view.StateOf(run.to)[i * num_channels + channel] = input;
    }
  }
}

struct DeltaRuleWork {
  RecurrenceView view;
  int width;       // Of the grid, in sequences.
  int num_strips;  // In each head.
};

template <int kColumnLanes>
__global__ void __launch_bounds__(kThreads, 3) ApplyDeltaRule(DeltaRuleWork work) {
  const RecurrenceView& view = work.view;
  const int num_sequences = *view.num_sequences;
  const int block = static_cast<int>(blockIdx.y * work.num_strips + blockIdx.z);
  LetNextKernelStart();
  AwaitEarlierKernels();
  for (int s = static_cast<int>(blockIdx.x); s < num_sequences; s += work.width) {
    for (int r = view.run_indptr[s]; r < view.run_indptr[s + 1]; ++r) {
      const StateRun run = view.runs[r];
      Strip<kColumnLanes> strip;
      strip.Advance(view, run);
      KeepInputs(view, run, block * kThreads + Thread(),
                 view.shape.num_heads * work.num_strips * kThreads);
    }
  }
}

template <int kColumnLanes>
void LaunchStrips(const RecurrenceView& view, int width, const Stream& stream) {
  using Shaped = Strip<kColumnLanes>;
  const int num_strips = static_cast<int>(DivideUp(view.shape.value_dim, Shaped::kColumns));
  LaunchEarly(
      ApplyDeltaRule<kColumnLanes>,
      {dim3(width, view.shape.num_heads, num_strips), kThreads, 2 * sizeof(typename Shaped::Tile)},
      stream, {view, width, num_strips});
}

}  // namespace

void LaunchDeltaRule(const RecurrenceView& view, int width, const Stream& stream) {
  static_assert(Strip<4>::kKeyRoom == kMaxKeyDim / 2 && Strip<8>::kKeyRoom == kMaxKeyDim);
  if (view.layout.key_room == kMaxKeyDim) return LaunchStrips<8>(view, width, stream);
  LaunchStrips<4>(view, width, stream);
}

}  // namespace kvrelay::cuda
