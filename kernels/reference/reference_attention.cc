#include "kernels/reference/reference_attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/mapped_memory.h"

namespace kvrelay {
namespace {

// One head of one token. The scale is used only if the type is int8.
template <class Byte>
struct Head {
  DType dtype;
  Byte* elements;
  Byte* scale;
};

template <class Byte>
void ConvertHead(Head<Byte> from, Head<std::byte> to, int head_dim) {
  if (from.dtype == to.dtype) {
    std::memcpy(to.elements, from.elements, head_dim * SizeOf(to.dtype));
    std::memcpy(to.scale, from.scale, SizeOfScale(to.dtype));
    return;
  }
  std::vector<float> values(head_dim);
  float scale = 0;
  if (HasScales(from.dtype)) {
    std::memcpy(&scale, from.scale, sizeof(scale));
    DequantizeKv({from.elements, values.size()}, scale, from.dtype, values.data());
  } else {
    Convert(from.elements, from.dtype, values.data(), DType::kF32, head_dim);
  }
  if (HasScales(to.dtype)) {
    scale = KvScaleOf(values, to.dtype);
    std::memcpy(to.scale, &scale, sizeof(scale));
    QuantizeKv(values, scale, to.dtype, to.elements);
  } else {
    Convert(values.data(), DType::kF32, to.elements, to.dtype, head_dim);
  }
}

// [page][layer][slot][keys, values][head][elements, scale]
class ReferenceKvStore final : public KvStore {
 public:
  ReferenceKvStore(const KvGeometry& geometry, int num_pages)
      : geometry_(geometry),
        num_pages_(num_pages),
        memory_(geometry.PageBytes() * geometry.layout.NumIds(num_pages),
                MappedMemory::Use::kSparse) {}

  const KvGeometry& geometry() const override { return geometry_; }
  int num_pages() const override { return num_pages_; }

  void CopyPage(PageId from, PageId to) override {
    std::memmove(Page(to), Page(from), geometry_.PageBytes());
  }

  void Gather(const KvSlots& slots, DType dtype, void* host) const override {
    for (int64_t i = 0; i < NumHeads(slots); ++i) {
      ConvertHead(Stored(slots, i), OnHost(slots, i, dtype, static_cast<std::byte*>(host)),
                  geometry_.head_dim);
    }
  }

  void Scatter(const KvSlots& slots, DType dtype, const void* host) override {
    for (int64_t i = 0; i < NumHeads(slots); ++i) {
      ConvertHead(OnHost(slots, i, dtype, static_cast<const std::byte*>(host)), Stored(slots, i),
                  geometry_.head_dim);
    }
  }

 private:
  std::byte* Page(PageId page) const { return memory_.data() + page * geometry_.PageBytes(); }

  // They are indexed as on the host: [keys, values][slot][head].
  int64_t NumHeads(const KvSlots& slots) const {
    return int64_t{2} * slots.count * geometry_.num_heads;
  }

  template <class Byte>
  Head<Byte> OnHost(const KvSlots& slots, int64_t index, DType dtype, Byte* host) const {
    const int64_t row_bytes = geometry_.head_dim * SizeOf(dtype);
    return {dtype, host + index * row_bytes,
            host + NumHeads(slots) * row_bytes + index * SizeOfScale(dtype)};
  }

  Head<std::byte> Stored(const KvSlots& slots, int64_t index) const {
    const DType dtype = geometry_.dtype;
    const int64_t head = index % geometry_.num_heads;
    const int64_t slot = slots.first + index / geometry_.num_heads % slots.count;
    const int64_t half = index / geometry_.num_heads / slots.count;
    const int64_t row = int64_t{slots.layer} * geometry_.page_size + slot % geometry_.page_size;
    std::byte* elements =
        Page(slots.pages[slot / geometry_.page_size]) +
        ((2 * row + half) * geometry_.num_heads + head) * geometry_.HeadBytes(dtype);
    return {dtype, elements, elements + geometry_.head_dim * SizeOf(dtype)};
  }

  KvGeometry geometry_;
  int num_pages_;
  MappedMemory memory_;
};

class ReferenceAttention final : public Attention {
 public:
  explicit ReferenceAttention(AttentionSpec spec)
      : spec_(std::move(spec)), kv_width_(spec_.num_kv_heads * spec_.head_dim) {}

  void Plan(const PagedBatch& batch, KvStore& store) override {
    CheckContiguity(batch, store.geometry().layout);
    store_ = &store;
    tokens_.clear();
    for (size_t s = 0; s < batch.kv_last_page_len.size(); ++s) {
      const int num_pages = batch.kv_indptr[s + 1] - batch.kv_indptr[s];
      const int length = (num_pages - 1) * store.geometry().page_size + batch.kv_last_page_len[s];
      const int end_row = batch.qo_indptr[s + 1];
      for (int row = batch.qo_indptr[s]; row < end_row; ++row) {
        tokens_.push_back({batch.kv_indices.subspan(batch.kv_indptr[s], num_pages),
                           length - (end_row - row), batch.positions[row], batch.HiddenFrom(row),
                           batch.IsLong(row)});
      }
    }
  }

  void RotateAndStore(int layer, Rows qkv) override {
    RotateQueries(layer, qkv.Columns(0, spec_.num_heads * spec_.head_dim));
    const RopeSpec& rope = spec_.ropes[spec_.RopeIndexOf(layer)];
    for (int row = 0; row < qkv.num_rows; ++row) {
      const Token& token = tokens_[row];
      float* const keys = qkv.row(row) + spec_.num_heads * spec_.head_dim;
      for (int head = 0; head < spec_.num_kv_heads; ++head) {
        Rotate(rope, token, keys + head * spec_.head_dim);
      }
      store_->Scatter({token.pages, layer, token.slot, 1}, DType::kF32, keys);
    }
  }

  void RotateQueries(int layer, Rows queries) override {
    const RopeSpec& rope = spec_.ropes[spec_.RopeIndexOf(layer)];
    for (int row = 0; row < queries.num_rows; ++row) {
      const Token& token = tokens_[row];
      for (int head = 0; head < spec_.num_heads; ++head) {
        Rotate(rope, token, queries.row(row) + head * spec_.head_dim);
      }
      const float scale = spec_.query_scaling.After(TreeMask{token.slot, token.masked}.size() - 1);
      for (int i = 0; i < queries.num_cols; ++i) queries.row(row)[i] *= scale;
    }
  }

  void Attend(int layer, int window, Rows queries, Rows out) override {
    const int group_size = spec_.num_heads / spec_.num_kv_heads;
    std::vector<float> kv;
    for (int row = 0; row < queries.num_rows; ++row) {
      const int count = GatherSeen(tokens_[row], layer, window, kv);
      for (int head = 0; head < spec_.num_heads; ++head) {
        const Rows keys = {&kv[head / group_size * spec_.head_dim], count, spec_.head_dim,
                           kv_width_};
        const Rows values = {keys.row(count), count, spec_.head_dim, kv_width_};
        AttendHead(queries.row(row) + head * spec_.head_dim, keys, values,
                   spec_.SinkOf(layer, head), out.row(row) + head * spec_.head_dim);
      }
    }
  }

 private:
  struct Token {
    std::span<const PageId> pages;
    int slot;
    int position;
    uint32_t masked;
    bool is_long;
  };

  // Returns how many slots the token sees, and leaves their keys and then their values in `kv`.
  int GatherSeen(const Token& token, int layer, int window, std::vector<float>& kv) const {
    std::vector<int> slots;
    for (int slot = token.slot; slot >= 0 && (window == 0 || std::ssize(slots) < window); --slot) {
      const int bit = token.slot - 1 - slot;
      if (bit < 0 || bit >= kMaxTreeRows || (token.masked >> bit & 1) == 0) slots.push_back(slot);
    }
    const int count = std::ssize(slots), span = token.slot + 1 - slots.back();
    std::vector<float> all(size_t{2} * span * kv_width_);
    store_->Gather({token.pages, layer, slots.back(), span}, DType::kF32, all.data());
    kv.clear();
    for (const int half : {0, span}) {
      for (auto slot = slots.rbegin(); slot != slots.rend(); ++slot) {
        const float* row = &all[int64_t{half + *slot - slots.back()} * kv_width_];
        kv.insert(kv.end(), row, row + kv_width_);
      }
    }
    return count;
  }

  static void Rotate(const RopeSpec& rope, const Token& token, float* head) {
    const int half = rope.size();
    for (int i = 0; i < half; ++i) {
      const double angle = rope.Angle(token.position, i, token.is_long);
      const double cosine = std::cos(angle) * rope.magnitude;
      const double sine = std::sin(angle) * rope.magnitude;
      const double x = head[i];
      const double y = head[i + half];
      head[i] = static_cast<float>(x * cosine - y * sine);
      head[i + half] = static_cast<float>(y * cosine + x * sine);
    }
  }

  void AttendHead(const float* query, Rows keys, Rows values, double sink, float* out) const {
    std::vector<double> weights(keys.num_rows);
    for (int t = 0; t < keys.num_rows; ++t) {
      double dot = 0;
      for (int d = 0; d < keys.num_cols; ++d) dot += double{query[d]} * keys.row(t)[d];
      weights[t] = dot * spec_.score_scale;
      if (const double cap = spec_.score_cap; cap > 0)
        weights[t] = cap * std::tanh(weights[t] / cap);
    }
    const double largest = *std::max_element(weights.begin(), weights.end());
    double total = std::exp(sink - largest);
    for (double& weight : weights) {
      weight = std::exp(weight - largest);
      total += weight;
    }
    for (int d = 0; d < values.num_cols; ++d) {
      double sum = 0;
      for (int t = 0; t < values.num_rows; ++t) sum += weights[t] * values.row(t)[d];
      out[d] = static_cast<float>(sum / total);
    }
  }

  AttentionSpec spec_;
  int kv_width_;
  KvStore* store_ = nullptr;
  std::vector<Token> tokens_;  // one for each row of the batch
};

}  // namespace

std::unique_ptr<KvStore> CreateReferenceKvStore(const KvGeometry& geometry, int num_pages) {
  return std::make_unique<ReferenceKvStore>(geometry, num_pages);
}

std::unique_ptr<Attention> CreateReferenceAttention(const AttentionSpec& spec) {
  return std::make_unique<ReferenceAttention>(spec);
}

}  // namespace kvrelay
