// What a device must provide to run a decoder.
//
// On the CPU, every output row depends on its own inputs alone, bit for bit: never on the other
// rows of the batch, the number of threads, the page size or which pages hold a sequence.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/dtype.h"
#include "kernels/kv_store.h"
#include "kernels/quantized.h"
#include "kernels/sampler.h"
#include "kernels/views.h"

namespace kvrelay {

class Accelerator;

// Floats in device memory.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual float* data() const = 0;
};

// Weights [num_rows, num_cols], packed as their back end likes: a row for each output.
class Matrix {
 public:
  virtual ~Matrix() = default;
  virtual int num_rows() const = 0;
  virtual int num_cols() const = 0;
  virtual int64_t size_bytes() const = 0;
};

enum class WriteMode { kOverwrite, kAdd };

enum class Activation { kSilu, kGeluTanh };

enum class NormKind { kRms, kLayer };

struct Norm {
  NormKind kind = NormKind::kRms;
  float epsilon = 0;
  int size = 0;                   // a row is normalised in groups of this many columns
  const float* weight = nullptr;  // [size] device memory
  const float* bias = nullptr;    // [size] device memory, or null
  bool per_group = false;         // weight and bias are [groups, size] instead

  // For the group that begins at column `col`.
  constexpr Norm At(int col) const {
    const int offset = per_group ? col : 0;
    return {kind, epsilon, size, weight + offset, bias != nullptr ? bias + offset : nullptr};
  }
};

// RoPE turns elements i and i + frequencies.size() of each query and key head by
// Angle(position, i), and multiplies both by `magnitude`. The rest of the head stays as it is.
struct RopeSpec {
  std::vector<float> frequencies;  // none for no RoPE
  float magnitude = 1;
  // Below this position an angle is a float product, as in transformers. From it on, which only a
  // moving window reaches, the product is exact: a float's error would grow without end.
  int exact_from = std::numeric_limits<int>::max();
  // LongRoPE's second set, of the same size, for the rows that PagedBatch::long_rows marks.
  std::vector<float> long_frequencies = {};

  int size() const { return static_cast<int>(frequencies.size()); }

  double Angle(int position, int i, bool is_long = false) const {
    const float frequency = is_long ? long_frequencies[i] : frequencies[i];
    if (position >= exact_from) return position * double{frequency};
    return static_cast<float>(position) * frequency;
  }
};

struct AttentionSpec {
  int num_heads = 0;  // query head h reads KV head h / (num_heads / num_kv_heads)
  int num_kv_heads = 0;
  int head_dim = 0;
  float score_scale = 0;
  std::vector<RopeSpec> ropes = std::vector<RopeSpec>(1);  // at least one
  std::vector<int> layer_ropes;  // [layer] into `ropes`; if empty, every layer takes the first
  float score_cap = 0;           // unless 0, scaled scores are bent as by Backend::SoftCap()

  int RopeIndexOf(int layer) const { return layer_ropes.empty() ? 0 : layer_ropes[layer]; }
};

// The largest forward pass that is to come.
struct PassLimits {
  int num_rows = 0;
  int num_sequences = 0;  // and rows of logits
  int64_t num_pages = 0;  // in all its page tables
};

// Throws std::logic_error if `layout` calls for consecutive pages, and a sequence of `batch` lacks
// them.
void CheckContiguity(const PagedBatch& batch, const PoolLayout& layout);

// Causal attention over a KvStore: planned once for a batch, then run for each layer.
class Attention {
 public:
  virtual ~Attention() = default;

  // As Backend::Reserve().
  virtual void Reserve(const PassLimits& /*limits*/) {}

  // `batch` and `store` must stay valid until the last call for this plan, which sees all that was
  // scattered before it was made. The ops of the plan before must have finished.
  virtual void Plan(const PagedBatch& batch, KvStore& store) = 0;

  // `qkv` is [num_rows, (num_heads + 2 * num_kv_heads) * head_dim]. Applies RoPE to its queries
  // and keys in place, and writes its keys and values to their slots, converted as by Scatter().
  virtual void RotateAndStore(int layer, Rows qkv) = 0;
  // Waits until that has been done, and not for later ops. Only then may its slots be gathered.
  virtual void AwaitStored(int /*layer*/) {}

  // `queries` and `out` are [num_rows, num_heads * head_dim]. A row sees the last `window` slots
  // of its TreeMask, or all of them if `window` is 0. Slots past the end of a
  // sequence may hold anything, NaN included.
  virtual void Attend(int layer, int window, Rows queries, Rows out) = 0;
};

// Ops that can be run again, on the same memory, for the cost of one.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void Replay() = 0;
};

// The weights of a product, and a bias [weights.num_rows()] in device memory or null.
struct Linear {
  const Matrix& weights;
  const float* bias = nullptr;
};

// Not thread-safe: it belongs to the engine thread, and outlives all that it creates.
// Creating something throws std::bad_alloc if the device lacks the memory. Ops run in order, and
// may still be running when their calls return. The defaults suit a back end on the host.
class Backend {
 public:
  virtual ~Backend() = default;

  // The device and instruction set, such as "cpu-avx2". CPUs of one name compute equal bits.
  virtual std::string name() const = 0;

  // Null if its memory is the host's.
  virtual Accelerator* accelerator() { return nullptr; }

  // The contents are unspecified.
  virtual std::unique_ptr<Buffer> Allocate(int64_t num_floats) = 0;
  virtual std::unique_ptr<Buffer> Upload(std::span<const float> values) = 0;

  // Copies `values` to device memory.
  virtual void Write(std::span<const float> values, float* target);

  // Host-readable values of `rows`, which must be dense. Valid until the next op.
  virtual std::span<const float> Download(Rows rows) = 0;

  // Stacks the rows of `parts`, which agree in num_cols, and loses none of their precision.
  virtual std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) = 0;

  // Copies `weights`. MatMul() with the result rounds its inputs, as quantized.h describes.
  virtual std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) = 0;

  virtual std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) = 0;
  virtual std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) = 0;
  virtual std::unique_ptr<Sampler> CreateSampler(int vocab_size);

  // Takes the scratch memory for passes within `limits` over the matrices packed so far, so that
  // none of them allocates. No pass may then be larger.
  virtual void Reserve(const PassLimits& /*limits*/) {}

  // After Reserve(): notes the ops that `issue` calls, without running them. Null if that would
  // gain nothing. They may take no list from the host. Attention, in a replay, follows its latest
  // plan, which must have as many rows as the recorded one, in the same store. Each must be a
  // sequence of its own, unless the batch has trees.
  virtual std::unique_ptr<Graph> Record(const std::function<void()>& /*issue*/) { return nullptr; }

  // Waits for the ops so far. Their pages may go to another owner only after this.
  virtual void Finish() {}

  // out[i] = table[ids[i]]
  virtual void Embed(const Matrix& table, std::span<const int32_t> ids, WriteMode mode,
                     Rows out) = 0;

  // out[i] = x[indices[i]]. `out` may be the first rows of `x` if the indices ascend.
  virtual void SelectRows(Rows x, std::span<const int32_t> indices, Rows out) = 0;

  // `out` may be `x`.
  virtual void Normalize(const Norm& norm, Rows x, Rows out) = 0;

  // out = x · weightsᵀ + bias. `bias` is [weights.num_rows()] in device memory, or null.
  virtual void MatMul(Rows x, const Matrix& weights, const float* bias, WriteMode mode,
                      Rows out) = 0;

  // x = activation(x), times `multiplier` element by element unless its data is null.
  virtual void Activate(Activation activation, Rows x, Rows multiplier) = 0;

  // out = factor * x. `out` may be `x`.
  virtual void Scale(float factor, Rows x, WriteMode mode, Rows out) = 0;

  // x = cap * tanh(x / cap)
  virtual void SoftCap(float cap, Rows x) = 0;

  // MatMul() of what Normalize() or Activate() gives, which a device need never store as floats.
  // `scratch`, of the shape of `x`, and the activation's `x` are left unspecified.
  virtual void NormalizeAndMatMul(const Norm& norm, Rows x, Rows scratch, const Linear& linear,
                                  Rows out);
  virtual void ActivateAndMatMul(Activation activation, Rows x, Rows multiplier,
                                 const Linear& linear, WriteMode mode, Rows out);
};

}  // namespace kvrelay
