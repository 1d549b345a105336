// The GPU's implementation of each op in kernels/ops.h: a kernel, and an Enqueue() that launches
// it.
#include <variant>

#include "kernels/cuda/elements.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/ops.h"

namespace kvrelay::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

// A launch in which each thread owns eight consecutive elements of one row.
LaunchShape OverElements(int num_rows, int num_cols) {
  return {{static_cast<unsigned>(num_rows), BlocksFor(num_cols, kThreads * kEight)}, kThreads};
}

__device__ int Row() { return static_cast<int>(blockIdx.x); }
__device__ int Column() { return (static_cast<int>(blockIdx.y) * kThreads + Thread()) * kEight; }

__device__ Eight LoadOwn(const Rows& rows, int row) {
  return LoadEight(rows.data, rows.dtype, row * rows.stride + Column(), rows.num_cols - Column());
}

__device__ void StoreOwn(const Eight& eight, const Rows& rows, int row) {
  StoreEight(eight, rows.data, rows.dtype, row * rows.stride + Column(), rows.num_cols - Column());
}

struct ConversionWork {
  Rows x;
  Rows out;
};

__global__ void ConvertRows(ConversionWork work) {
  LetNextKernelStart();
  AwaitEarlierKernels();
  StoreOwn(LoadOwn(work.x, Row()), work.out, Row());
}

void Enqueue(const MatMulOp& op, const OpContext& context) {
  if (MatMulRunner::CanReadDirectly(op)) return context.matmul.Multiply(op, op.x);
  const Rows inputs = context.matmul.Inputs(op);
  LaunchConversion(op.x, inputs, context.stream);
  context.matmul.Multiply(op, inputs);
}

struct LookUpWork {
  const int32_t* list;
  int32_t* indices;  // Each is replaced by that element of the list.
  int count;
};

__global__ void LookUp(LookUpWork work) {
  for (int i = Thread(); i < work.count; i += kThreads)
    work.indices[i] = work.list[work.indices[i]];
}

void Enqueue(const EmbedOp& op, const OpContext& context) {
  const int count = static_cast<int>(op.ids.size());
  int32_t* const ids = context.uploader.Send(op.ids, context.indices);
  if (op.lookup != nullptr)
    Launch(LookUp, {dim3(1), kThreads}, context.stream, {op.lookup, ids, count});
  LaunchEmbed(ViewOf(*op.table), ids, op.mode, op.out.Slice(0, count), context.stream);
}

struct SelectionWork {
  Rows x;
  const int32_t* indices;
  Rows out;
};

// A thread goes down its columns, so that a row is read before it is overwritten.
__global__ void SelectRows(SelectionWork work) {
  for (int i = 0; i < work.out.num_rows; ++i) {
    StoreOwn(LoadOwn(work.x, work.indices[i]), work.out, i);
  }
}

void Enqueue(const SelectRowsOp& op, const OpContext& context) {
  Launch(SelectRows, OverElements(1, op.x.num_cols), context.stream,
         {op.x, context.uploader.Send(op.indices, context.indices),
          op.out.Slice(0, static_cast<int>(op.indices.size()))});
}

// A team of threads normalises one group: the whole block, or for a small group a warp. A thread
// writes only what it has read, so it may work in place. If the row is one group, `op.out` may
// be wider than `op.x`, and is then padded with zeros.
template <int kTeam>
__global__ void Normalize(NormalizeOp op) {
  constexpr int kStep = kTeam * kEight;
  const int group = static_cast<int>(blockIdx.y) * Max(1, kThreads / kTeam) + Thread() / kTeam;
  const int size = op.group_size(), first = size * group, own = Thread() % kTeam * kEight;
  const bool exists = first < op.x.num_cols;
  const float *weights = op.WeightOf(group), *bias = op.BiasOf(group);
  if (exists && own < size) Prefetch(weights + own);
  LetNextKernelStart();
  AwaitEarlierKernels();
  if (!exists) return;

  const auto mean_of = [&](float sum) {
    if constexpr (kTeam == kWarpSize) {
      return WarpSum(sum) / static_cast<float>(size);
    } else {
      return BlockSum<kTeam / kWarpSize>(sum) / static_cast<float>(size);
    }
  };
  const int64_t start = Row() * op.x.stride + first;
  float mean = 0;
  const auto centred = [&](int col) {
    const Eight eight = LoadEight(op.x.data, op.x.dtype, start + col, size - col);
    return EightOf([&](int i) { return col + i < size ? eight.at[i] - mean : 0; });
  };
  if (op.kind == NormKind::kLayer) {
    float sum = 0;
    for (int col = own; col < size; col += kStep) sum += Sum(centred(col));
    mean = mean_of(sum);
  }
  float squares = 0;
  for (int col = own; col < size; col += kStep) {
    const Eight eight = centred(col);
    squares += Sum(EightOf([&](int i) { return eight.at[i] * eight.at[i]; }));
  }
  const float scale = 1 / sqrtf(mean_of(squares) + op.epsilon);

  const Rows& out = op.out;
  const int padded_size = size + out.num_cols - op.x.num_cols;
  for (int col = own; col < padded_size; col += kStep) {
    const Eight eight = centred(col), weight = LoadEight(weights + col, size - col);
    Eight result = EightOf([&](int i) { return eight.at[i] * scale * weight.at[i]; });
    if (bias != nullptr) result = result + LoadEight(bias + col, size - col);
    StoreEight(result, out.data, out.dtype, Row() * out.stride + first + col, padded_size - col);
  }
}

void Enqueue(const NormalizeOp& op, const OpContext& context) {
  constexpr int kLargeTeam = 512;
  const int num_groups = op.x.num_cols / op.group_size();
  if (op.group_size() <= kWarpSize * kEight) {
    return LaunchEarly(Normalize<kWarpSize>,
                       {dim3(op.x.num_rows, BlocksFor(num_groups, kWarps)), kThreads},
                       context.stream, op);
  }
  LaunchEarly(Normalize<kLargeTeam>,
              {dim3(op.x.num_rows, num_groups), kLargeTeam, kLargeTeam / kWarpSize * sizeof(float)},
              context.stream, op);
}

struct ActivationWork {
  ActivateOp op;
  Rows out;
};

// Unlike fminf(), this keeps a NaN.
__device__ float CappedAtLimit(float value) { return value > kSwigluLimit ? kSwigluLimit : value; }

// Every activation is x * sigmoid(gate), since (1 + tanh u) / 2 = sigmoid(2u).
__global__ void Activate(ActivationWork work) {
  LetNextKernelStart();
  AwaitEarlierKernels();
  const ActivateOp& op = work.op;
  const Eight inputs = LoadOwn(op.x, Row());
  const bool is_clamped = op.activation == Activation::kClampedSwiglu;
  Eight factors = EightOf([](int) { return 1.0F; });
  if (!op.multiplier.is_absent()) {
    const Eight given = LoadOwn(op.multiplier, Row());
    factors = EightOf([&](int i) {
      return is_clamped ? 1 - CappedAtLimit(-CappedAtLimit(given.at[i])) : given.at[i];
    });
  }
  const Eight result = EightOf([&](int i) {
    const float x = is_clamped ? CappedAtLimit(inputs.at[i]) : inputs.at[i];
    const float gate = op.activation == Activation::kGeluTanh
                           ? 1.59576912F * x * (1 + 0.044715F * x * x)
                           : x * (is_clamped ? kSwigluGain : 1);
    return x / (1 + expf(-gate)) * factors.at[i];
  });
  StoreOwn(result, work.out, Row());
}

void Enqueue(const ActivateOp& op, const OpContext& context) {
  LaunchActivation(op, op.x, context.stream);
}

__global__ void Gate(GateOp op) {
  LetNextKernelStart();
  AwaitEarlierKernels();
  const Eight inputs = LoadOwn(op.x, Row());
  const Eight gates = op.gates.num_cols > 1
                          ? LoadOwn(op.gates, Row())
                          : EightOf([&](int) { return LoadOne(op.gates, Row(), 0); });
  StoreOwn(EightOf([&](int i) { return inputs.at[i] / (1 + expf(-gates.at[i])); }), op.x, Row());
}

void Enqueue(const GateOp& op, const OpContext& context) {
  LaunchEarly(Gate, OverElements(op.x.num_rows, op.x.num_cols), context.stream, op);
}

__global__ void Scale(ScaleOp op) {
  LetNextKernelStart();
  AwaitEarlierKernels();
  const Eight inputs = LoadOwn(op.x, Row());
  const Eight scaled = EightOf([&](int i) { return op.factor * inputs.at[i]; });
  StoreOwn(op.mode == WriteMode::kAdd ? scaled + LoadOwn(op.out, Row()) : scaled, op.out, Row());
}

void Enqueue(const ScaleOp& op, const OpContext& context) {
  LaunchEarly(Scale, OverElements(op.x.num_rows, op.x.num_cols), context.stream, op);
}

__global__ void SoftCap(SoftCapOp op) {
  const Eight inputs = LoadOwn(op.x, Row());
  StoreOwn(EightOf([&](int i) { return SoftCapped(inputs.at[i], op.cap); }), op.x, Row());
}

void Enqueue(const SoftCapOp& op, const OpContext& context) {
  Launch(SoftCap, OverElements(op.x.num_rows, op.x.num_cols), context.stream, op);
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

void LaunchOp(const Op& op, const OpContext& context) {
  std::visit([&](const auto& each) { Enqueue(each, context); }, op);
}

// A norm of whole rows and an activation write the product's input directly, which saves a launch
// and a trip through memory.
void LaunchFusedOp(const Op& producer, const MatMulOp& product, const OpContext& context) {
  const auto* norm = std::get_if<NormalizeOp>(&producer);
  if (norm != nullptr && norm->group_size() == norm->x.num_cols) {
    NormalizeOp redirected = *norm;
    redirected.out = context.matmul.Inputs(product);
    Enqueue(redirected, context);
  } else if (const auto* activation = std::get_if<ActivateOp>(&producer)) {
    LaunchActivation(*activation, context.matmul.Inputs(product), context.stream);
  } else {
    LaunchOp(producer, context);
    return Enqueue(product, context);
  }
  context.matmul.Multiply(product, context.matmul.Inputs(product));
}

void LaunchConversion(Rows x, Rows out, const Stream& stream) {
  LaunchEarly(ConvertRows, OverElements(out.num_rows, out.num_cols), stream, {x, out});
}

void LaunchActivation(const ActivateOp& op, Rows out, const Stream& stream) {
  LaunchEarly(Activate, OverElements(out.num_rows, out.num_cols), stream, {op, out});
}

void LaunchBias(const float* bias, WriteMode mode, Rows out, const Stream& stream) {
  Launch(Bias, OverElements(out.num_rows, out.num_cols), stream, {bias, mode, out});
}

}  // namespace kvrelay::cuda
