// The forward pass of every supported architecture.
#pragma once

#include <memory>

#include "common/model/config.h"
#include "common/model/model.h"
#include "common/model/weights.h"
#include "kernels/backend.h"

namespace kvrelay {

// `weights` were loaded for `config` on `backend`, which must outlive the result.
// Forward() allocates only for a batch with more tokens or logit rows than any before it.
std::unique_ptr<Model> CreateDecoder(DecoderConfig config, DecoderWeights weights,
                                     Backend& backend);

}  // namespace kvrelay
