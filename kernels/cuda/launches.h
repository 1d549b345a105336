// The kernels behind products, KV transfers and sampling, as functions that queue them.
// All pointers are to device memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/attention_spec.h"
#include "kernels/cuda/fp8_layout.h"
#include "kernels/cuda/panel_format.h"
#include "kernels/cuda/runtime.h"
#include "kernels/kv_store.h"
#include "kernels/ops.h"
#include "kernels/quantized.h"
#include "kernels/sampling_rules.h"

namespace kvrelay::cuda {

// Asks the code that the driver has loaded for this device what it was compiled with.
KernelFeatures ProbeKernelFeatures(int device);

// For these two, each tensor may be of any float type. The columns of `out` past those of the input
// become zero.
void LaunchConversion(Rows x, Rows out, const Stream& stream);
void LaunchActivation(const ActivateOp& op, Rows out, const Stream& stream);

// Adds `bias` to each row, or overwrites it with that.
void LaunchBias(const float* bias, WriteMode mode, Rows out, const Stream& stream);

// Weights [num_rows, num_cols]: row after row in `dtype`, or in the blocks of quantized.h. FP8
// alone is as fp8_layout.h describes.
struct MatrixView {
  const std::byte* data = nullptr;
  int num_rows = 0;
  int num_cols = 0;
  DType dtype = DType::kF32;
  bool is_quantized = false;
  bool allows_fp8_inputs = false;  // See QuantizedMatrix.
  BlockEncoding encoding = {};
  const int32_t* input_order = nullptr;  // See QuantizedMatrix.
  PanelFormat format = {};
  Fp8Scales fp8_scales = {};

  constexpr bool is_fp8() const { return is_quantized && encoding.codes == Codes::kFp8; }
  constexpr DType input_type() const { return is_quantized ? DType::kBF16 : dtype; }
};

void LaunchEmbed(const MatrixView& table, const int32_t* ids, WriteMode mode, Rows out,
                 const Stream& stream);
// Copies a product's 16-bit inputs, padding included, into the order of weights that have one.
void LaunchInputGather(const MatrixView& weights, Rows x, Rows out, const Stream& stream);

// Heads of one type, one after another. Int8 and fp8 ones have a scale each.
struct Heads {
  std::byte* elements = nullptr;
  float* scales = nullptr;
  DType dtype = DType::kF32;
  int head_dim = 0;
};

// The pages of a sequence: those of a list or, without one, consecutive ones.
struct DevicePages {
  const PageId* list = nullptr;
  int first = 0;  // an index into the list, or else a page

  constexpr PageId operator[](int index) const {
    return list ? list[first + index] : first + index;
  }
};

// One layer of a pool. Each page of it is [keys, values][slot][head].
struct KvLayer {
  Heads heads;
  int num_heads = 0;
  int page_size = 0;
  int page_stride = 1;  // in such pages, from one to the next

  constexpr int64_t page_heads() const { return int64_t{2} * page_size * num_heads; }

  constexpr int64_t HeadIndex(const DevicePages& pages, int slot, bool is_value, int head) const {
    const int64_t sheet = int64_t{pages[slot / page_size]} * page_stride * 2 + is_value;
    return (sheet * page_size + slot % page_size) * num_heads + head;
  }
};

// Slots outside a pool: [keys, values][slot][head].
struct SlotBlock {
  Heads heads;
  int num_slots = 0;
  int num_heads = 0;

  // Any scales follow the elements, at the next multiple of kAccessBytes.
  static SlotBlock At(std::byte* data, const KvGeometry& geometry, DType dtype, int num_slots) {
    const int64_t element_bytes =
        int64_t{2} * num_slots * geometry.num_heads * geometry.head_dim * SizeOf(dtype);
    auto* const scales = reinterpret_cast<float*>(data + RoundUp(element_bytes, kAccessBytes));
    return {{data, scales, dtype, geometry.head_dim}, num_slots, geometry.num_heads};
  }
  // An upper bound on its size, which is a multiple of kAccessBytes.
  static int64_t Room(const KvGeometry& geometry, DType dtype, int num_slots) {
    return RoundUp(num_slots * geometry.SlotBytes(dtype), kAccessBytes) + kAccessBytes;
  }

  constexpr int64_t HeadIndex(int slot, bool is_value, int head) const {
    return (int64_t{is_value ? num_slots : 0} + slot) * num_heads + head;
  }
};

// Between the slots [first, first + count) and those of `block` from `block_first` on.
struct KvExchange {
  KvLayer layer;
  const PageId* pages = nullptr;
  int first = 0;
  int count = 0;
  SlotBlock block;
  int block_first = 0;
  bool gathers = false;
  int first_head = 0;  // The head of the layer that is the first of `block`.
};

void LaunchExchange(const KvExchange& exchange, const Stream& stream);
// `first_layer` is followed by the others, at intervals of `layer_heads`.
void LaunchCopyPage(const KvLayer& first_layer, int num_layers, int64_t layer_heads, PageId from,
                    PageId to, const Stream& stream);

// One row of a batch.
struct RowPlace {
  int32_t first_page;  // DevicePages::first of its sequence
  TreeMask mask;
  int32_t position;
  int32_t is_long = 0;    // as PagedBatch::IsLong()
  float query_scale = 1;  // from QueryScaling
  // The segments that the row is in. If there are several, each leaves a partial result.
  int32_t num_partials = 0;
  int32_t first_partial = 0;
};

inline constexpr int kMaxHeadDim = 512;

struct RopeView {
  const float* frequencies = nullptr;  // followed by the long ones, if a row may ask for those
  int num_frequencies = 0;
  float magnitude = 1;
  int exact_from = 0;

  static RopeView Of(const RopeSpec& rope, const float* frequencies) {
    return {frequencies, rope.size(), rope.magnitude, rope.exact_from};
  }

  // As RopeSpec::Angle().
  constexpr double Angle(int position, int i) const {
    if (position >= exact_from) return position * double{frequencies[i]};
    return static_cast<float>(position) * frequencies[i];
  }
};

// One slot of an edit. Its keys are rotated if its positions differ.
struct SlotEdit {
  int32_t from;
  int32_t to;
  int32_t from_position;
  int32_t to_position;
};

struct EditView {
  KvLayer layer;
  const PageId* old_pages = nullptr;
  const PageId* new_pages = nullptr;
  const SlotEdit* slots = nullptr;
  SlotBlock block;  // scratch for all of them, in the layer's type
  RopeView rope;
};

void LaunchEdit(const EditView& edit, const Stream& stream);

// Fills `cos_sin`, [num_rows][cosines, sines][num_frequencies].
void LaunchRopeCosSin(const RopeView& rope, const RowPlace* rows, int num_rows, float* cos_sin,
                      const Stream& stream);

// A SampleRequest, with its adjustments and its random number already computed.
struct DeviceSampleRequest {
  int32_t row;
  int32_t first_adjustment;
  int32_t num_adjustments;
  int32_t first_mask_word;  // negative if there is no mask
  int32_t num_logprobs;     // negative if not even the sampled token's is wanted
  int32_t given;            // negative if there is none
  int32_t top_k;
  float top_p;
  float min_p;
  float temperature;
  double uniform;
};

struct DeviceSampleResult {
  TokenLogprob sampled;  // its token is negative if a logit is not finite, or at a dead end
  TokenLogprob top[kMaxLogprobs];
};

struct SamplingView {
  Rows logits;
  const DeviceSampleRequest* requests = nullptr;
  const Adjustment* adjustments = nullptr;
  const uint32_t* masks = nullptr;
  Rows scores;  // scratch, with a row for each request
  DeviceSampleResult* results = nullptr;
  int32_t* tokens = nullptr;  // The token of each result, or 0 if it has none.
};

void LaunchSampling(const SamplingView& view, const Stream& stream);

// Returns how many of `sums`, [kNumSums], it fills. Their total is a checksum of the bytes. Without
// `mixes` it is a plain sum, which serves to measure read bandwidth. Sizes are multiples of
// kAccessBytes.
inline constexpr int kNumSums = 1024;
int LaunchChecksum(const void* data, int64_t size_bytes, bool mixes, uint64_t* sums,
                   const Stream& stream);
// As bf16, the values are of either sign and of about 0.01.
void LaunchFillWithNoise(void* data, int64_t size_bytes, uint64_t seed, const Stream& stream);

}  // namespace kvrelay::cuda
