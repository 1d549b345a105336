#pragma once

#include <memory>

#include "common/model/model.h"
#include "common/model/weight_loader.h"
#include "common/runtime/graphs.h"
#include "kernels/backend.h"
#include "kernels/collectives.h"

namespace kvrelay {

// Returns the Model that runs a decoder on its devices. It moves the residual stream from the host
// to the GPU, replays graphs, and waits for the device; the arithmetic is all in the Decoder.
//
// The weights of the first `split.num_host_layers` layers must be on `split.host`, with the
// embedding tables unless the head is tied to them, and so must the experts that `split` names. All
// others must be on `backend`. Both back ends must outlive the result. Forward() allocates only for
// a batch that has more tokens or more rows of logits than any before it.
std::unique_ptr<Model> PlaceDecoder(LoadedDecoder loaded, Backend& backend,
                                    const ModelSplit& split = {});

// What PlaceDecoder() would report of that model.
ModelInfo DescribeModel(const LoadedDecoder& loaded, Backend& backend, const ModelSplit& split);

// One rank of a model, over that rank's own pool. All ranks must run every pass together. Only the
// first has logits and embeddings, and only it reads or writes a batch's residuals.
class RankModel : public Model {
 public:
  virtual DecodeGraphs& graphs() = 0;
  // The first row of the residual stream, as the latest pass left it.
  virtual std::span<const float> DownloadStream() = 0;
};

// `backend` and `collectives` must outlive the result.
std::unique_ptr<RankModel> PlaceRank(std::unique_ptr<Decoder> decoder, Backend& backend,
                                     Collectives& collectives);

}  // namespace kvrelay
