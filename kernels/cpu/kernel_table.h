// The entry points of one instruction set, and their arguments. The code that lays data out for
// products and attention is compiled once, and calls the inner loops from many threads at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cpu/arithmetic.h"
#include "kernels/ops.h"
#include "kernels/quantized.h"

namespace kvrelay {

struct ConvolutionTask;
struct CpuOpContext;
struct RecurrentWeights;
struct StripTask;

// The form in which a product reads its inputs, and attention its queries and softmax weights. All
// but the first hold the same values, rounded to bf16.
enum class InputForm {
  kF32,
  kBf16,       // widened to floats again
  kBf16Pairs,  // two in each 32-bit term
  kBf16Amx,    // pairs too, laid out for AMX; only for products
};

constexpr int InputsPerTerm(InputForm form) { return form >= InputForm::kBf16Pairs ? 2 : 1; }

// With bf16 inputs, an operand of a smaller magnitude counts as zero. Every product and every sum
// is then a multiple of 2^-114, and so never a denormal, which instruction sets treat differently.
inline constexpr float kLeastBf16Operand = 0x1p-50F;

inline constexpr int kDepthStep = 4;        // Terms that one iteration of a product consumes.
inline constexpr int kAmxSide = 16;         // rows, and terms in a row, of an AMX register
inline constexpr int kMaxBlockRows = 264;   // rows of a MatMulTask
inline constexpr int kMaxPanelStreams = 4;  // panels read side by side...
inline constexpr int kMaxStreamedRows = 3;  // ...for up to this many rows

constexpr int DepthStepOf(InputForm form) {
  return form == InputForm::kBf16Amx ? kAmxSide : kDepthStep;
}

// How a product of few rows reads its weights, which it needs only once.
struct Streaming {
  bool is_single = false;     // One stream, rather than up to kMaxPanelStreams side by side.
  int prefetch_bytes = 1024;  // How far ahead of each stream.
};

// Where the sums of a matrix product go.
struct ProductOutput {
  const float* bias;
  WriteMode mode;
  Rows out;  // every row and column
};

// Some rows of a matrix product by some of its panels.
struct MatMulTask {
  // Every row of the product, in tiles: [tile][depth / step][row in tile][step], where the step is
  // DepthStepOf(form). AMX reads up to one register's worth past the end.
  const float* x;
  InputForm form;
  EvenSplit tile_rows;
  const std::byte* weights;  // every panel, as PackedMatrix describes
  DType dtype;
  int depth;  // terms, padded with zeros to a whole number of steps
  ProductOutput output;
  Streaming streaming;

  Range tiles;
  Range panels;
};

// The most that any target takes for one block of a row's rounded inputs.
constexpr int InputBlockBytes(Codes codes) { return codes == Codes::kFp8 ? 136 : 76; }

// A MatMulTask for quantised weights.
struct QuantizedTask {
  const std::byte* inputs;  // [block][row], as round_rows leaves them
  QuantizedMatrix weights;
  ProductOutput output;
  Streaming streaming;

  Range rows;
  Range panels;
};

inline constexpr int kBlockSlots = 16;  // slots that lie together in memory
// The blocks that all queries of a task visit before moving on. Another number gives other bits.
inline constexpr int kChunkBlocks = 4;
inline constexpr int kChunkSlots = kChunkBlocks * kBlockSlots;
inline constexpr int kMaxTaskQueries = 96;

// Queries are packed in groups of this many terms: [group][kMaxTaskQueries][kQueryGroupTerms].
inline constexpr int kQueryGroupTerms = 16;

// One head of one row.
struct Query {
  const float* values;  // [head_dim]
  float* out;           // [head_dim]
  Range slots;          // The slots that it attends to.
  float sink;           // As AttentionSpec::SinkOf().
};

// Slots that lie in the same pages for some consecutive queries of a task.
struct Segment {
  Range queries;
  Range slots;  // They start at a multiple of kChunkSlots.

  int num_chunks() const { return DivideUp(slots.size(), kChunkSlots); }
};

using BlockList = std::array<const std::byte*, kChunkBlocks>;

// Where one chunk's KV lies. An int8 block is followed by its scales, [kBlockSlots] floats.
struct ChunkBlocks {
  BlockList keys;    // each [head_dim][kBlockSlots]
  BlockList values;  // each [kBlockSlots][padded_dim]
};

// Queries that read the same KV head, of one sequence or of several that begin with the same pages.
struct AttentionTask {
  std::span<const Query> queries;
  std::span<const Segment> segments;  // Each query's ascend, and cover all its slots.
  int head_dim;
  int padded_dim;  // head_dim, rounded up to whole vectors
  float score_scale;
  float score_cap;  // or 0
  DType dtype;
  InputForm form;             // kF32 unless the type is bf16. Pairs need an even head_dim.
  const ChunkBlocks* chunks;  // of each segment in turn, and one more that is only prefetched

  float* packed_queries;  // scratch for head_dim terms of each query, in whole groups
  float* paired_chunk;    // scratch [kChunkSlots][padded_dim], for kBf16Pairs
  float* sums;            // scratch [queries][padded_dim]
};

// A loop of nothing but multiply-adds, which measures an instruction's peak rate.
struct PeakLoop {
  int flops_per_round = 0;
  // The result grows by one for each multiply-add, so that none is optimised away.
  float (*run)(int64_t num_rounds) = nullptr;
};

// Optional instructions, as bits.
enum CpuFeature : unsigned {
  kByteDot = 1,     // VNNI, or Arm's SDOT
  kBf16Dot = 2,     // AVX-512 BF16
  kByteMatrix = 4,  // AMX, or Arm's I8MM
};

struct KernelTable {
  const char* name;
  unsigned features = 0;  // The CpuFeature bits that it needs.
  // Tables of one family compute the same bits, for f32 and for bf16 activations.
  const char* f32_family;
  const char* bf16_family;
  // The forms that bf16 activations take.
  InputForm product_form = InputForm::kBf16;
  InputForm attention_form = InputForm::kBf16;
  Streaming streaming = {};
  // A block of rows meets every panel in turn, so it should stay in the second-level cache.
  int row_block_bytes;
  int min_block_rows = 72;
  int num_lanes;      // floats in a vector; a panel is two vectors wide
  int max_tile_rows;  // of a matrix product, except in AMX

  // Runs a whole op, on the threads of `context`. Only the engine thread calls this entry.
  void (*run_op)(const Op& op, const CpuOpContext& context);

  // Runs some rows of an op on the calling thread, if its rows are independent. Returns whether
  // they are.
  bool (*run_rows)(const Op& op, Range rows);

  // Writes one tile of MatMulTask::x.
  void (*pack_tile)(InputForm form, Rows x, int depth, float* tile);
  void (*multiply)(const MatMulTask& task);
  // Rounds some rows of `x` for these weights.
  void (*round_rows)(const QuantizedMatrix& weights, Rows x, Range rows, std::byte* inputs);
  void (*multiply_quantized)(const QuantizedTask& task);
  // Only a target without a fused multiply-add has this. See CpuOptions::emulates_fma.
  void (*multiply_quantized_fused)(const QuantizedTask& task) = nullptr;
  void (*attend)(const AttentionTask& task);
  // Rotates head[i] and head[i + half] by the cosine cos_sin[i] and the sine cos_sin[i + half].
  void (*rotate)(const float* cos_sin, int half, float* head);
  // Rounds keys or values as the inputs of a bf16 product are rounded.
  void (*narrow_to_bf16)(const float* values, int count, std::byte* out);
  // Convert() to f16, but faster.
  void (*narrow_to_f16)(const float* values, int count, std::byte* out);

  // The inner loops of a Recurrence.
  void (*convolve)(const ConvolutionTask& task);
  // Turns one token's gates into each head's strength, sigmoid(b), and then each head's decay.
  void (*compute_gates)(const RecurrentWeights& weights, const float* gates, float* out);
  void (*update_strip)(const StripTask& task);
  // A target has these if it has multiply_quantized_fused.
  void (*convolve_fused)(const ConvolutionTask& task) = nullptr;
  void (*update_strip_fused)(const StripTask& task) = nullptr;

  // A loop is absent if the table does not use its instruction.
  PeakLoop f32_peak;
  PeakLoop bf16_peak;
  PeakLoop int8_peak;
  // Reads equal parts of `data` side by side, and returns the sum of its words. Each part is a
  // whole number of cache lines.
  uint32_t (*read_streams)(std::span<const std::byte> data, int num_streams, int prefetch_bytes);
};

}  // namespace kvrelay
