// The text that a model is calibrated on. The model writes it itself, so it is in the model's own
// languages and styles, and needs no tokenizer.
#pragma once

#include <absl/functional/function_ref.h>

#include <span>
#include <vector>

#include "common/base/token.h"
#include "common/model/batch.h"
#include "common/model/decoder.h"
#include "kernels/backend.h"

namespace kvrelay {

// Some sequences of equal length. Each has one page of KV, whose id is the sequence's index.
struct SampleText {
  // A text of the size that suits the model, with every token 0.
  explicit SampleText(const DecoderConfig& config);

  std::span<Token> sequence(int index) { return std::span(tokens).subspan(index * length, length); }

  int num_sequences;
  int length;
  std::vector<Token> tokens;  // [num_sequences, length]
};

// A store with a page for each of `num_sequences` of a SampleText, in `num_layers` layers.
std::unique_ptr<KvStore> CreateSampleStore(Backend& backend, const DecoderConfig& config,
                                           int num_sequences, int num_layers);

// Fills `text` by sampling from `decoder`, whose weights are on `backend`, with a fixed seed. Equal
// logits give equal tokens on every machine. `on_progress` gets the share that is done.
void WriteSampleText(const Decoder& decoder, Backend& backend, SampleText& text,
                     absl::FunctionRef<void(double share)> on_progress);

}  // namespace kvrelay
