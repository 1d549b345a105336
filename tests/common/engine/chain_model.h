#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "common/model/model.h"

namespace kvrelay::test {

// A trivial model. A slot holds its token, and the likeliest next token is a hash of all the slots
// that the page table leads to, in every layer: any wrong page changes the answer.
//
// As a hybrid it gives the same answers, but its first layer is recurrent, and keeps only its part
// of the hash. With a sliding window, the layers that have it hash only its slots.
class ChainModel final : public Model {
 public:
  // In one case out of `error_period`, unless that is 0, the right token is only its second choice.
  explicit ChainModel(int error_period = 0, bool is_hybrid = false, SlidingWindow window = {})
      : error_period_(error_period) {
    info_.sliding_window = std::move(window);
    if (is_hybrid) info_.layer_shapes = {{.recurrent = kStateShape}, {1, 2}};
  }

  // A state is as large as 12 tokens of f32.
  static constexpr RecurrentShape kStateShape = {1, 6, 7, 1, 6};

  static constexpr int kVocabSize = 300;
  static constexpr int kNumLayers = 2;

  // What it must generate, worked out from the tokens alone.
  static std::vector<Token> Continue(std::vector<Token> tokens, int count,
                                     const SlidingWindow& window = {}) {
    for (int i = 0; i < count; ++i) {
      uint32_t hash = 0;
      for (int layer = 0; layer < kNumLayers; ++layer) {
        const int first = window.Contains(layer) ? window.FirstSlot(std::ssize(tokens)) : 0;
        for (const Token token : std::span(tokens).subspan(first)) hash = Fold(hash, token);
      }
      tokens.push_back(hash % kVocabSize);
    }
    return {tokens.end() - count, tokens.end()};
  }

  const ModelInfo& info() const override { return info_; }

  Rows Forward(const Batch& batch, KvStore& store,
               absl::FunctionRef<void(int)> on_layer_stored) override {
    const PagedBatch paged = batch.paged();
    CheckContiguity(paged, store.geometry().layout);
    ++num_passes_;
    std::vector<Token> tokens(batch.tokens().begin(), batch.tokens().end());
    for (Token& token : tokens) token = batch.token_lookup() ? batch.token_lookup()[token] : token;
    std::vector<uint32_t> hashes(tokens.size());
    if (info_.is_hybrid()) {
      for (const StateRun& run : batch.states().runs) Recur(run, tokens, store, hashes);
      on_layer_stored(0);
    }
    for (int layer = info_.is_hybrid() ? 1 : 0; layer < kNumLayers; ++layer) {
      for (size_t s = 0; s + 1 < paged.qo_indptr.size(); ++s) {
        const bool has_window = info_.sliding_window.Contains(layer);
        const auto pages =
            (has_window ? batch.windowed() : paged).kv_indices.subspan(paged.kv_indptr[s]);
        const int last_row = paged.qo_indptr[s + 1] - 1;
        const int num_slots =
            (paged.kv_indptr[s + 1] - paged.kv_indptr[s] - 1) * store.geometry().page_size +
            paged.kv_last_page_len[s];
        for (int row = paged.qo_indptr[s]; row <= last_row; ++row) {
          const TreeMask mask{num_slots - 1 - (last_row - row), paged.HiddenFrom(row)};
          const int first_row = paged.qo_indptr[s];
          EXPECT_EQ(paged.positions[row] - paged.positions[first_row],
                    mask.size() - 1 - (num_slots - 1 - (last_row - first_row)));
          float slot[4];
          std::ranges::fill(slot, tokens[row]);
          store.Scatter({pages, layer, mask.slot, 1}, DType::kF32, slot);
          if (!std::ranges::binary_search(batch.logit_rows(), row)) continue;
          for (int i = has_window ? info_.sliding_window.FirstSlot(mask.size()) : 0;
               i < mask.size(); ++i) {
            store.Gather({pages, layer, mask.SlotAt(i), 1}, DType::kF32, slot);
            hashes[row] = Fold(hashes[row], static_cast<Token>(slot[0]));
          }
        }
      }
      on_layer_stored(layer);
    }
    logits_.clear();
    for (const int row : batch.logit_rows()) {
      logits_.resize(logits_.size() + kVocabSize);
      logits_[logits_.size() - kVocabSize + hashes[row] % kVocabSize] = 5;
      if (error_period_ == 0 || hashes[row] / kVocabSize % error_period_ != 0) continue;
      logits_[logits_.size() - kVocabSize + (hashes[row] + 1) % kVocabSize] = 5.1F;
    }
    return {logits_.data(), static_cast<int>(batch.logit_rows().size()), kVocabSize, kVocabSize};
  }

  Rows StartForward(const Batch& batch, KvStore& store) override {
    is_finished_ = false;
    return Model::StartForward(batch, store);
  }
  void Finish() override { is_finished_ = true; }
  // Whether Finish() has been called since the last StartForward().
  bool is_finished() const { return is_finished_; }

  std::span<const float> Embed(std::span<const Token>) override { return {}; }

  int num_passes() const { return num_passes_; }

 private:
  static uint32_t Fold(uint32_t hash, Token token) { return (hash * 8191 + token + 1) % 65521; }

  static void Recur(const StateRun& run, std::span<const Token> tokens, KvStore& store,
                    std::span<uint32_t> hashes) {
    std::array<float, kStateShape.num_floats()> state{};
    if (run.from != kNoState) store.Gather({{&run.from, 1}, 0, 0, 1}, DType::kF32, state.data());
    for (int row = run.first_row; row < run.first_row + run.num_rows; ++row) {
      hashes[row] = Fold(static_cast<uint32_t>(state[0]), tokens[row]);
      state[0] = static_cast<float>(hashes[row]);
    }
    store.Scatter({{&run.to, 1}, 0, 0, 1}, DType::kF32, state.data());
  }

  ModelInfo info_{.vocab_size = kVocabSize,
                  .max_context = 1000,
                  .num_layers = kNumLayers,
                  .num_kv_heads = 1,
                  .head_dim = 2,
                  // Any RoPE allows a window, and this one turns nothing.
                  .attention = {.num_kv_heads = 1, .head_dim = 2, .ropes = {{{0}}}}};
  const int error_period_;
  int num_passes_ = 0;
  bool is_finished_ = true;
  std::vector<float> logits_;
};

}  // namespace kvrelay::test
