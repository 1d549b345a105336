// The ops that work within one row.
#include "kernels/cuda/elements.h"
#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

// A thread for eight elements: rows along x, and columns along y.
LaunchShape OverElements(int num_rows, int num_cols) {
  return {{static_cast<unsigned>(num_rows), BlocksFor(num_cols, kThreads * kEight)}, kThreads};
}

__device__ int Row() { return static_cast<int>(blockIdx.x); }
__device__ int Column() { return (static_cast<int>(blockIdx.y) * kThreads + Thread()) * kEight; }

__device__ Eight LoadOwn(const Rows& rows, int row) {
  return LoadEight(RowOf(rows, row) + Column(), rows.num_cols - Column());
}

__device__ void StoreOwn(const Eight& eight, const Rows& rows, int row) {
  StoreEight(eight, RowOf(rows, row) + Column(), rows.num_cols - Column());
}

__device__ void StoreOwn(const Eight& eight, const TypedRows& out, int num_cols) {
  StoreEight(eight, out.data, out.dtype, Row() * out.stride + Column(),
             num_cols + out.num_padding - Column());
}

struct NormWork {
  Norm norm;
  Rows x;
  TypedRows out;
};

// A block for each group. A thread writes only what it has read, so it may work in place.
__global__ void Normalize(NormWork work) {
  constexpr int kStep = kThreads * kEight;
  const int size = work.norm.size, first = size * static_cast<int>(blockIdx.y),
            own = Thread() * kEight;
  const Norm norm = work.norm.At(first);
  const float* x = RowOf(work.x, Row()) + first;
  float mean = 0;
  const auto centred = [&](int col) {
    const Eight eight = LoadEight(x + col, size - col);
    return EightOf([&](int i) { return col + i < size ? eight.at[i] - mean : 0; });
  };
  if (norm.kind == NormKind::kLayer) {
    float sum = 0;
    for (int col = own; col < size; col += kStep) sum += Sum(centred(col));
    mean = BlockSum<kWarps>(sum) / static_cast<float>(size);
  }
  float squares = 0;
  for (int col = own; col < size; col += kStep) {
    const Eight eight = centred(col);
    squares += Sum(EightOf([&](int i) { return eight.at[i] * eight.at[i]; }));
  }
  const float scale =
      1 / sqrtf(BlockSum<kWarps>(squares) / static_cast<float>(size) + norm.epsilon);

  const TypedRows& out = work.out;
  for (int col = own; col < size + out.num_padding; col += kStep) {
    const Eight eight = centred(col), weight = LoadEight(norm.weight + col, size - col);
    Eight result = EightOf([&](int i) { return eight.at[i] * scale * weight.at[i]; });
    if (norm.bias != nullptr) result = result + LoadEight(norm.bias + col, size - col);
    StoreEight(result, out.data, out.dtype, Row() * out.stride + first + col,
               size + out.num_padding - col);
  }
}

struct ActivationWork {
  Activation activation;
  Rows x;
  Rows multiplier;
  TypedRows out;
};

// Both activations are x * sigmoid(gate), since (1 + tanh u) / 2 = sigmoid(2u).
__global__ void Activate(ActivationWork work) {
  const Eight inputs = LoadOwn(work.x, Row());
  const Eight factors = work.multiplier.data != nullptr ? LoadOwn(work.multiplier, Row())
                                                        : EightOf([](int) { return 1.0F; });
  const Eight result = EightOf([&](int i) {
    const float x = inputs.at[i];
    const float gate =
        work.activation == Activation::kSilu ? x : 1.59576912F * x * (1 + 0.044715F * x * x);
    return x / (1 + expf(-gate)) * factors.at[i];
  });
  StoreOwn(result, work.out, work.x.num_cols);
}

struct ScalingWork {
  float factor;
  Rows x;
  WriteMode mode;
  Rows out;
};

__global__ void Scale(ScalingWork work) {
  const Eight inputs = LoadOwn(work.x, Row());
  const Eight scaled = EightOf([&](int i) { return work.factor * inputs.at[i]; });
  StoreOwn(work.mode == WriteMode::kAdd ? scaled + LoadOwn(work.out, Row()) : scaled, work.out,
           Row());
}

struct CappingWork {
  float cap;
  Rows x;
};

__global__ void SoftCap(CappingWork work) {
  const Eight inputs = LoadOwn(work.x, Row());
  StoreOwn(EightOf([&](int i) { return SoftCapped(inputs.at[i], work.cap); }), work.x, Row());
}

struct NarrowingWork {
  Rows x;
  TypedRows out;
};

__global__ void NarrowRows(NarrowingWork work) {
  StoreOwn(LoadOwn(work.x, Row()), work.out, work.x.num_cols);
}

struct SelectionWork {
  Rows x;
  const int32_t* indices;
  Rows out;
};

// A thread goes down its columns, so that a row is read before it is overwritten.
__global__ void SelectRows(SelectionWork work) {
  for (int i = 0; i < work.out.num_rows; ++i)
    StoreOwn(LoadOwn(work.x, work.indices[i]), work.out, i);
}

struct BiasWork {
  const float* bias;
  WriteMode mode;
  Rows out;
};

__global__ void Bias(BiasWork work) {
  const Eight bias = LoadEight(work.bias + Column(), work.out.num_cols - Column());
  StoreOwn(work.mode == WriteMode::kAdd ? bias + LoadOwn(work.out, Row()) : bias, work.out, Row());
}

}  // namespace

void LaunchNormalize(const Norm& norm, Rows x, const TypedRows& out, const Stream& stream) {
  const dim3 grid(x.num_rows, x.num_cols / norm.size);
  Launch(Normalize, {grid, kThreads, kWarps * sizeof(float)}, stream, {norm, x, out});
}

void LaunchActivate(Activation activation, Rows x, Rows multiplier, const TypedRows& out,
                    const Stream& stream) {
  Launch(Activate, OverElements(x.num_rows, x.num_cols + out.num_padding), stream,
         {activation, x, multiplier, out});
}

void LaunchScale(float factor, Rows x, WriteMode mode, Rows out, const Stream& stream) {
  Launch(Scale, OverElements(x.num_rows, x.num_cols), stream, {factor, x, mode, out});
}

void LaunchSoftCap(float cap, Rows x, const Stream& stream) {
  Launch(SoftCap, OverElements(x.num_rows, x.num_cols), stream, {cap, x});
}

void LaunchNarrow(Rows x, const TypedRows& out, const Stream& stream) {
  Launch(NarrowRows, OverElements(x.num_rows, x.num_cols + out.num_padding), stream, {x, out});
}

void LaunchSelectRows(Rows x, const int32_t* indices, Rows out, const Stream& stream) {
  Launch(SelectRows, OverElements(1, x.num_cols), stream, {x, indices, out});
}

void LaunchBias(const float* bias, WriteMode mode, Rows out, const Stream& stream) {
  Launch(Bias, OverElements(out.num_rows, out.num_cols), stream, {bias, mode, out});
}

}  // namespace kvrelay::cuda
