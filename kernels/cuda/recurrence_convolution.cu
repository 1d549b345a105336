// What a Recurrence computes before it touches its matrices: the convolution and the gates.
#include "kernels/cuda/elements.h"
#include "kernels/cuda/recurrence_launches.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;

__device__ float Sigmoid(float x) { return 1 / (1 + expf(-x)); }

__device__ float InputOf(const RecurrenceView& view, ConvInput input, int channel) {
  if (input.row < 0) return 0;
  if (input.state == kNoState) return LoadOne(view.channels, input.row, channel);
  return view.StateOf(input.state)[input.row * view.shape.num_channels + channel];
}

// The warp writes the results of `size` channels from `first` on, and then zeros up to `room`.
// Returns the sum of the squares that this lane wrote.
__device__ float ConvolveHead(const RecurrenceView& view, int row, int first, int size, int room,
                              float* out) {
  const int num_past = view.shape.num_conv_rows;
  const ConvInput* const past = view.past_inputs + int64_t{row} * num_past;
  float squares = 0;
  for (int i = Lane(); i < room; i += kWarpSize) {
    float sum = 0;
    if (i < size) {
      const float* const taps = view.weights.conv.row(first + i);
      for (int tap = 0; tap < num_past; ++tap) {
        sum = fmaf(taps[tap], InputOf(view, past[tap], first + i), sum);
      }
      sum = fmaf(taps[num_past], LoadOne(view.channels, row, first + i), sum);
    }
    const float result = sum * Sigmoid(sum);
    out[i] = result;
    squares = fmaf(result, result, squares);
  }
  return squares;
}

__device__ void ComputeGates(const RecurrenceView& view, int row, int head, float* out) {
  const float a =
      LoadOne(view.gates, row, view.shape.num_heads + head) + view.weights.decay_bias.row(0)[head];
  const float softplus = fmaxf(a, 0) + log1pf(expf(-fabsf(a)));
  out[0] = Sigmoid(LoadOne(view.gates, row, head));
  out[1] = expf(-expf(view.weights.log_rate.row(0)[head]) * softplus);
}

// A warp for each head of each row: queries, then keys, then values.
__global__ void Convolve(RecurrenceView view) {
  constexpr float kEpsilon = 1e-6F;
  const RecurrentShape& shape = view.shape;
  const TokenLayout& layout = view.layout;
  const int row = static_cast<int>(blockIdx.x);
  const int index = static_cast<int>(blockIdx.y) * kWarps + Warp();
  const int head = index - 2 * layout.num_key_heads;
  float* const token = view.tokens + int64_t{row} * layout.num_floats;
  LetNextKernelStart();
  AwaitEarlierKernels();
  if (head >= shape.num_heads) return;
  if (head >= 0) {
    const int first = 2 * layout.num_key_heads * shape.key_dim + head * shape.value_dim;
    ConvolveHead(view, row, first, shape.value_dim, layout.value_room,
                 token + layout.ValuesAt(head));
    if (Lane() == 0) ComputeGates(view, row, head, token + layout.GatesAt(head));
    return;
  }
  float* const out = token + layout.QueryAt(index);
  const float squares =
      WarpSum(ConvolveHead(view, row, index * shape.key_dim, shape.key_dim, layout.key_room, out));
  const float divisor = index < layout.num_key_heads ? static_cast<float>(shape.key_dim) : 1;
  const float scale = 1 / sqrtf((squares + kEpsilon) * divisor);
  for (int i = Lane(); i < shape.key_dim; i += kWarpSize) out[i] *= scale;
}

}  // namespace

void LaunchConvolution(const RecurrenceView& view, const Stream& stream) {
  const int num_heads = 2 * view.layout.num_key_heads + view.shape.num_heads;
  LaunchEarly(Convolve, {dim3(view.out.num_rows, BlocksFor(num_heads, kWarps)), kThreads}, stream,
              view);
}

}  // namespace kvrelay::cuda
