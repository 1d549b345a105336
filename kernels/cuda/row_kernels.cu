// The ops that work within one row.
#include "kernels/cuda/device_math.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;

// A thread for each element: rows along x, and columns along y.
LaunchShape OverElements(Rows rows) {
  return {{static_cast<unsigned>(rows.num_rows), BlocksFor(rows.num_cols, kThreads)}, kThreads};
}

__device__ int Row() { return static_cast<int>(blockIdx.x); }
__device__ int Column() { return static_cast<int>(blockIdx.y) * kThreads + Thread(); }

// Each call needs `partial`, [kWarps], of its own.
__device__ float BlockSum(float value, float* partial) {
  value = WarpSum(value);
  if (Lane() == 0) partial[Warp()] = value;
  SyncBlock();
  float sum = 0;
  for (int warp = 0; warp < kWarps; ++warp) sum += partial[warp];
  return sum;
}

struct NormWork {
  Norm norm;
  Rows x;
  Rows out;
};

// A block for each group. A thread writes only what it has read, so it may work in place.
__global__ void Normalize(NormWork work) {
  const Norm& norm = work.norm;
  const float* x = RowOf(work.x, Row()) + int64_t{norm.size} * blockIdx.y;
  float* out = RowOf(work.out, Row()) + int64_t{norm.size} * blockIdx.y;
  const auto size = static_cast<float>(norm.size);
  float mean = 0;
  if (norm.kind == NormKind::kLayer) {
    for (int i = Thread(); i < norm.size; i += kThreads) mean += x[i];
    mean = BlockSum(mean, SharedMemory<float>()) / size;
  }
  float squares = 0;
  for (int i = Thread(); i < norm.size; i += kThreads) squares += (x[i] - mean) * (x[i] - mean);
  const float scale =
      1 / sqrtf(BlockSum(squares, SharedMemory<float>() + kWarps) / size + norm.epsilon);
  for (int i = Thread(); i < norm.size; i += kThreads) {
    out[i] = (x[i] - mean) * scale * norm.weight[i] + (norm.bias != nullptr ? norm.bias[i] : 0);
  }
}

struct ActivationWork {
  Activation activation;
  Rows x;
  Rows multiplier;
};

// Both activations are x * sigmoid(gate), since (1 + tanh u) / 2 = sigmoid(2u).
__global__ void Activate(ActivationWork work) {
  if (Column() >= work.x.num_cols) return;
  float& x = RowOf(work.x, Row())[Column()];
  const float gate =
      work.activation == Activation::kSilu ? x : 1.59576912F * x * (1 + 0.044715F * x * x);
  const float factor =
      work.multiplier.data != nullptr ? RowOf(work.multiplier, Row())[Column()] : 1;
  x = x / (1 + expf(-gate)) * factor;
}

struct SelectionWork {
  Rows x;
  const int32_t* indices;
  Rows out;
};

// A thread goes down a column, so that a row is read before it is overwritten.
__global__ void SelectRows(SelectionWork work) {
  if (Column() >= work.x.num_cols) return;
  for (int i = 0; i < work.out.num_rows; ++i)
    RowOf(work.out, i)[Column()] = RowOf(work.x, work.indices[i])[Column()];
}

struct BiasWork {
  const float* bias;
  WriteMode mode;
  Rows out;
};

__global__ void Bias(BiasWork work) {
  if (Column() >= work.out.num_cols) return;
  float& out = RowOf(work.out, Row())[Column()];
  out = work.bias[Column()] + (work.mode == WriteMode::kAdd ? out : 0);
}

struct NarrowingWork {
  Rows x;
  DType dtype;
  void* out;
};

__global__ void NarrowRows(NarrowingWork work) {
  if (Column() >= work.x.num_cols) return;
  StoreElement(RowOf(work.x, Row())[Column()], work.out, work.dtype,
               int64_t{Row()} * work.x.num_cols + Column());
}

}  // namespace

void LaunchNormalize(const Norm& norm, Rows x, Rows out, const Stream& stream) {
  const dim3 grid(x.num_rows, x.num_cols / norm.size);
  Launch(Normalize, {grid, kThreads, 2 * kWarps * sizeof(float)}, stream, {norm, x, out});
}

void LaunchActivate(Activation activation, Rows x, Rows multiplier, const Stream& stream) {
  Launch(Activate, OverElements(x), stream, {activation, x, multiplier});
}

void LaunchSelectRows(Rows x, const int32_t* indices, Rows out, const Stream& stream) {
  Launch(SelectRows, OverElements({nullptr, 1, x.num_cols}), stream, {x, indices, out});
}

void LaunchBias(const float* bias, WriteMode mode, Rows out, const Stream& stream) {
  Launch(Bias, OverElements(out), stream, {bias, mode, out});
}

void LaunchNarrow(Rows x, DType dtype, void* out, const Stream& stream) {
  Launch(NarrowRows, OverElements(x), stream, {x, dtype, out});
}

}  // namespace kvrelay::cuda
