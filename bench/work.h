// The least work that a model's arithmetic calls for, to set beside the machine's ceilings.
// Only matrix products, attention and recurrences count, and nothing that the result does not need.
#pragma once

#include "common/model/config.h"
#include "common/model/model.h"
#include "kernels/dtype.h"

namespace kvrelay {

// To compute the KV of a prompt and the logits of its last token.
double PrefillFlops(const DecoderConfig& config, int num_tokens);

// To advance one sequence that has `num_past` tokens.
double DecodeFlops(const DecoderConfig& config, int num_past);

// To advance `batch_size` such sequences: every matrix that they use once, and each one's recurrent
// state and KV, but the KV of the first `num_shared` tokens once for all.
double DecodeBytes(const DecoderConfig& config, const ModelInfo& model, DType kv_dtype,
                   int num_past, int batch_size, int num_shared);

}  // namespace kvrelay
