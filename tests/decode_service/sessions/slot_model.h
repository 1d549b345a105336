// A trivial model whose KV spells out how it came to be, and the same worked out on a plain list.
#pragma once

#include <array>
#include <cmath>
#include <vector>

#include "common/kv/kv_edit.h"
#include "common/model/model.h"
#include "kernels/attention.h"

namespace kvrelay::test {

using Head = std::array<float, 4>;

inline constexpr int kSlotVocabSize = 300;
inline constexpr int kSlotLayers = 2;
inline constexpr int kSlotWindow = 5;  // of layer 1
inline constexpr float kSlotFrequencies[] = {1, 0.0625F};

// A function of the token, turned to its position.
inline Head KeyOf(Token token, int layer, int position) {
  Head key;
  for (int i = 0; i < 2; ++i) {
    const double length = 1 + (token + layer) % 3;
    const double angle = token + position * double{kSlotFrequencies[i]};
    key[i] = static_cast<float>(length * std::cos(angle));
    key[i + 2] = static_cast<float>(length * std::sin(angle));
  }
  return key;
}

// A value is {token, layer, position when computed, digest of the values that it saw}: small
// integers, which f16 holds exactly. NaN spreads.
inline float Digest(const std::vector<Head>& values, double digest = 1) {
  for (const Head& value : values) {
    for (const float element : value) digest = std::fmod(digest * 31 + element, 2039);
  }
  return static_cast<float>(digest);
}

// Layer 1 runs first, and sees only its window. Layer 0 starts from that layer's digest, `input`.
inline Head ValueOf(Token token, int layer, int position, std::vector<Head> earlier, float input) {
  if (layer == 1 && std::ssize(earlier) >= kSlotWindow) {
    earlier.erase(earlier.begin(), earlier.end() - (kSlotWindow - 1));
  }
  return {static_cast<float>(token), static_cast<float>(layer), static_cast<float>(position % 2039),
          Digest(earlier, input)};
}

// Its likeliest next token is a digest of the first layer's values. As a hybrid it has one more
// layer, whose recurrent state starts with that digest, and takes the digest from there.
class SlotModel final : public Model {
 public:
  static constexpr RecurrentShape kStateShape = {1, 10, 10, 1, 10};
  using State = std::array<float, kStateShape.num_floats()>;

  explicit SlotModel(bool is_hybrid = false, bool declares_window = false) {
    if (declares_window) info_.sliding_window = {kSlotWindow, {false, true}};
    if (!is_hybrid) return;
    info_.layer_shapes = {{1, 4}, {1, 4}, {.recurrent = kStateShape}};
    ++info_.num_layers;
  }

  const ModelInfo& info() const override { return info_; }
  std::span<const float> Embed(std::span<const Token>) override { return {}; }

  Rows Forward(const Batch& batch, KvStore& store,
               absl::FunctionRef<void(int)> on_layer_stored) override {
    const PagedBatch paged = batch.paged();
    CheckContiguity(paged, store.geometry().layout);
    std::vector<float> digests(batch.tokens().size());
    std::vector<Head> first_values(digests.size(), {0, 0, 0, 1});
    for (int layer = kSlotLayers - 1; layer >= 0; --layer) {
      for (size_t s = 0; s + 1 < paged.qo_indptr.size(); ++s) {
        const auto pages =
            (layer == 1 ? batch.windowed() : paged).kv_indices.subspan(paged.kv_indptr[s]);
        const int num_slots =
            (paged.kv_indptr[s + 1] - paged.kv_indptr[s] - 1) * store.geometry().page_size +
            paged.kv_last_page_len[s];
        const int num_past = num_slots - (paged.qo_indptr[s + 1] - paged.qo_indptr[s]);
        std::vector<Head> values(2 * num_past);
        store.Gather({pages, layer, 0, num_past}, DType::kF32, values.data());
        values.erase(values.begin(), values.begin() + num_past);
        for (int row = paged.qo_indptr[s]; row < paged.qo_indptr[s + 1]; ++row) {
          const Token token = batch.tokens()[row];
          const Head slot[] = {
              KeyOf(token, layer, paged.positions[row]),
              ValueOf(token, layer, paged.positions[row], values, first_values[row][3])};
          store.Scatter({pages, layer, static_cast<int>(values.size()), 1}, DType::kF32, slot);
          values.push_back(slot[1]);
          digests[row] = Digest(values);
          first_values[row] = slot[1];
        }
      }
      on_layer_stored(layer);
    }
    for (const auto& [first_row, num_rows, from, to] : batch.states().runs) {
      State state{1};
      if (from != kNoState) store.Gather({{&from, 1}, kSlotLayers, 0, 1}, DType::kF32, &state);
      for (int row = first_row; row < first_row + num_rows; ++row) {
        digests[row] = state[0] = Digest({first_values[row]}, state[0]);
      }
      store.Scatter({{&to, 1}, kSlotLayers, 0, 1}, DType::kF32, &state);
    }
    if (info_.is_hybrid()) on_layer_stored(kSlotLayers);
    logits_.clear();
    for (const int row : batch.logit_rows()) {
      for (int token = 0; token < kSlotVocabSize; ++token) {
        logits_.push_back(-std::abs(std::fmod(digests[row], 1.0F * kSlotVocabSize) - 1.0F * token));
      }
    }
    return {logits_.data(), static_cast<int>(batch.logit_rows().size()), kSlotVocabSize,
            kSlotVocabSize};
  }

 private:
  ModelInfo info_{
      .vocab_size = kSlotVocabSize,
      .max_context = 1000,
      .num_layers = kSlotLayers,
      .num_kv_heads = 1,
      .head_dim = 4,
      .attention = {1, 1, 4, 1, {{{kSlotFrequencies[0], kSlotFrequencies[1]}, /*magnitude=*/1.5F}}},
      .fingerprint = {.architecture = "slots"}};
  std::vector<float> logits_;
};

// A session as a list of tokens, without pages.
struct DenseSession {
  struct Slot {
    Token token;
    int position;
    std::array<Head, kSlotLayers> values;
  };

  std::vector<Slot> slots;
  int next_position = 0;

  int size() const { return static_cast<int>(slots.size()); }

  std::vector<Head> Values(int layer) const {
    std::vector<Head> values;
    values.reserve(slots.size());
    for (const Slot& slot : slots) values.push_back(slot.values[layer]);
    return values;
  }

  void Push(Token token, int position) {
    Slot slot{token, position};
    slot.values[1] = ValueOf(token, 1, position, Values(1), 1);
    slot.values[0] = ValueOf(token, 0, position, Values(0), slot.values[1][3]);
    slots.push_back(slot);
  }

  void Append(Token token, const std::optional<Window>& window = {}) {
    while (window && size() >= window->capacity()) {
      const int num_sinks = window->num_sink_frames * window->frame_tokens;
      Drop(num_sinks, num_sinks + window->frame_tokens, /*moves_sinks=*/true);
    }
    Push(token, next_position++);
  }

  std::vector<Token> Generate(const std::vector<Token>& prompt, int count,
                              const std::optional<Window>& window = {}) {
    if (prompt.empty()) {
      const Slot last = slots.back();
      slots.pop_back();
      Push(last.token, last.position);
    }
    for (const Token token : prompt) Append(token, window);
    std::vector<Token> output;
    for (int i = 0; i < count; ++i) {
      Append(output.emplace_back(static_cast<int>(Digest(Values(0))) % kSlotVocabSize), window);
    }
    return output;
  }

  void Drop(int begin, int end, bool moves_sinks = false) {
    const int following = end < size() ? slots[end].position : next_position;
    slots.erase(slots.begin() + begin, slots.begin() + end);
    for (int i = 0; moves_sinks && begin < end && i < begin; ++i) {
      slots[i].position = following - begin + i;
    }
  }

  void Truncate(int length) {
    if (length == size()) return;
    slots.resize(length);
    next_position = length == 0 ? 0 : slots.back().position + 1;
  }

  void Compact() {
    next_position = 0;
    for (Slot& slot : slots) slot.position = next_position++;
  }
};

}  // namespace kvrelay::test
