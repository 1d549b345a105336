// What a device must provide to run a decoder.
//
// On the CPU, every output row depends on its own inputs alone, bit for bit: never on the other
// rows of the batch, the number of threads, the page size or which pages hold a sequence.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/attention.h"
#include "kernels/expert_mixer.h"
#include "kernels/kv_store.h"
#include "kernels/ops.h"
#include "kernels/quantized.h"
#include "kernels/recurrence.h"
#include "kernels/sampler.h"

namespace kvrelay {

class Accelerator;

// Owns an array in device memory, whose size is counted in floats.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual void* data() const = 0;

  // The start of the array, as a dense tensor of this shape and type.
  Rows View(int num_rows, int num_cols, DType dtype = DType::kF32) const {
    return {data(), num_rows, num_cols, num_cols, dtype};
  }
};

// The size of a Buffer that holds `count` elements of `dtype`.
constexpr int64_t FloatsToHold(int64_t count, DType dtype) {
  return static_cast<int64_t>((count * SizeOf(dtype) + sizeof(float) - 1) / sizeof(float));
}

// A captured series of ops, which can be run again on the same memory with a single launch.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void Replay() = 0;
};

// A device's memory and its kernels. Ops run in order, and may still be running when the call that
// issued them returns. A method that creates something throws std::bad_alloc if the device lacks
// the memory. The default implementations suit a back end that computes in host memory.
//
// Not thread-safe: it belongs to the engine thread. It must outlive everything that it creates.
class Backend {
 public:
  virtual ~Backend() = default;

  // The device and instruction set, such as "cpu-avx2".
  virtual std::string name() const = 0;

  // Names the way that it rounds, such as "cpu-bf16". CPUs that agree in it compute equal bits.
  virtual std::string numerics() const { return name(); }

  // Null if the back end computes in host memory.
  virtual Accelerator* accelerator() { return nullptr; }

  // Whether activations may be f16 or bf16 as well as f32. ops.h, attention.h, expert_mixer.h and
  // recurrence.h say which tensors that covers, and each Matrix says which types suit it.
  virtual bool takes_16_bit_activations() const { return false; }

  // The contents of a new buffer are unspecified.
  virtual std::unique_ptr<Buffer> Allocate(int64_t num_floats) = 0;
  // A new buffer with a copy of `values`.
  std::unique_ptr<Buffer> Upload(std::span<const float> values);

  // Copies `values` to the start of `target`, which must be dense and f32.
  virtual void Write(std::span<const float> values, Rows target);

  // The values of `rows`, which must be dense and f32, in host memory. Valid until the next op.
  virtual std::span<const float> Download(Rows rows);

  // Stacks the rows of `parts`, which agree in num_cols and in their type, and keeps that type.
  virtual std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) = 0;

  // Copies `weights`. A product with the result also rounds its inputs, as quantized.h describes.
  virtual std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) = 0;

  // Call this after packing a model's last matrix, so that the back end can share the model's
  // memory.
  virtual void FinishPacking() {}

  // `geometry` must be uniform.
  virtual std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) = 0;
  // A store of recurrent layers alone. Its pages are states, and have one slot each.
  virtual std::unique_ptr<KvStore> CreateStateStore(const RecurrentShape& shape, int num_layers,
                                                    int num_states);
  // The default is a plain loop, which defines the result.
  virtual std::unique_ptr<Recurrence> CreateRecurrence(const RecurrentShape& shape);
  virtual std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) = 0;
  // The matrices must outlive the mixer.
  virtual std::unique_ptr<ExpertMixer> CreateExpertMixer(const std::vector<ExpertLayer>& layers);
  virtual std::unique_ptr<Sampler> CreateSampler(int vocab_size);

  // Issues an op. A tensor of a type that the op does not take throws std::logic_error.
  void Run(const Op& op);

  // Issues `producer` and then `product`, whose input is the producer's output. That tensor is left
  // unspecified, because a device may pass the values straight on in the product's own type.
  void RunFused(const Op& producer, const MatMulOp& product);

  // Waits for all ops issued so far. A transfer may write to the pages that they use only after
  // this.
  virtual void Finish() {}

  // Allocates the scratch memory that passes within `limits` need for the matrices packed so far,
  // so that no pass allocates. No later pass may be larger.
  virtual void Reserve(const PassLimits& /*limits*/) {}

  // Captures the ops that `issue` issues, without running them. Returns null if the back end has no
  // use for graphs. Call Reserve() first, and issue no op that takes a span from the host.
  //
  // In a replay, attention follows its latest plan. That plan must be for the same store, and have
  // as many rows as the captured one. Each row must be a sequence of its own, unless the batch has
  // tree masks.
  virtual std::unique_ptr<Graph> Capture(const std::function<void()>& /*issue*/) { return nullptr; }

 private:
  // What Run() and RunFused() do once they have checked the types.
  virtual void Execute(const Op& op) = 0;
  virtual void ExecuteFused(const Op& producer, const MatMulOp& product);
};

}  // namespace kvrelay
