#pragma once

#include <memory>

#include "common/model/model.h"
#include "common/model/weight_loader.h"
#include "kernels/backend.h"

namespace kvrelay {

// Returns the Model that runs a decoder on its devices. It moves the residual stream from the host
// to the GPU, replays graphs, and waits for the device; the arithmetic is all in the Decoder.
//
// The weights of the first `split.num_host_layers` layers must be on `split.host`, with the
// embedding tables unless the head is tied to them, and so must the experts that `split` names. All
// others must be on `backend`. Both back ends must outlive the result. Forward() allocates only for
// a batch that has more tokens or more rows of logits than any before it.
std::unique_ptr<Model> PlaceDecoder(LoadedDecoder loaded, Backend& backend,
                                    const LayerSplit& split = {});

}  // namespace kvrelay
