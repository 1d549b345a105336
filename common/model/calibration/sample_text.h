// The text that a model is calibrated on. The model writes it itself, so it is in the model's own
// languages and styles, and needs no tokenizer.
#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "common/base/token.h"
#include "common/model/batch.h"
#include "common/model/decoder.h"
#include "kernels/backend.h"

namespace kvrelay {

// Some sequences of equal length. Each has one page of KV and one state, whose ids are the
// sequence's index.
struct SampleText {
  // A text of the size that suits the model, with every token 0.
  explicit SampleText(const DecoderConfig& config);

  std::span<Token> sequence(int index) { return std::span(tokens).subspan(index * length, length); }

  int num_sequences;
  int length;
  std::vector<Token> tokens;  // [num_sequences, length]
};

// The caches in which sequences of a SampleText run. Each store is created when it is first needed.
class SampleStores {
 public:
  // `config` and `backend` must outlive the stores.
  SampleStores(const DecoderConfig& config, Backend& backend, int num_sequences)
      : config_(config), backend_(backend), num_sequences_(num_sequences) {}

  // An empty batch with the stores' page size.
  static Batch CreateBatch();
  // Adds `tokens`, which follow `num_past` others of the sequence with this index.
  static void Add(int sequence, std::span<const Token> tokens, int num_past, bool wants_logits,
                  Batch& batch);

  void Plan(const Batch& batch, Workspace& workspace);

  // Frees the stores of earlier layers, except those that `layer` or a later one reads.
  void KeepFrom(int layer);

 private:
  const DecoderConfig& config_;
  Backend& backend_;
  const int num_sequences_;
  std::map<int, std::unique_ptr<KvStore>> stores_;  // By their first layer.
};

// Fills `text` by sampling from `decoder`, whose weights are on `backend`, with a fixed seed. Equal
// logits give equal tokens on every machine. `on_progress` gets the share that is done.
void WriteSampleText(const Decoder& decoder, Backend& backend, SampleText& text,
                     absl::FunctionRef<void(double share)> on_progress);

}  // namespace kvrelay
