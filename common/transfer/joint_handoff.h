// Imports that take several calls at once.
#pragma once

#include <functional>
#include <span>

#include "common/engine/kv_source.h"
#include "common/transfer/receiver.h"

namespace kvrelay {

// Calls a worker for a part of the import, and blocks until that call is over.
using PartFetcher = std::function<ImportResult(const HandoffPart&)>;

// A worker's place in a pipeline.
struct RemoteStage {
  LayerRange layers;
  bool offers_history = false;  // A stage after the first is always offered it.
  PartFetcher fetch;
};

// Has workers compute the import as a pipeline over layers: each stage gets the residuals of the
// one before it, by way of this worker. The engine runs any layers after the last stage's, and
// `on_local_work` is told each position up to which it has been given them.
//
// The first failure stops all stages. The result counts the tokens that had passed all of them.
ImportResult RunPipeline(const KvImport& import, std::span<const RemoteStage> stages,
                         int step_tokens, const std::function<void(int)>& on_local_work);

// Fetches the import up to `end` in a range of positions for each stream, all at once.
ImportResult FetchInStreams(const KvImport& import, int end, std::span<const PartFetcher> streams);

// Adds to `total` the bytes of `part`, and whether its KV is foreign.
void AddTraffic(const ImportResult& part, ImportResult& total);

}  // namespace kvrelay
