#pragma once

#include <memory>
#include <vector>

#include "common/base/token.h"
#include "common/kv/provenance.h"

namespace kvrelay {

// The inputs that stand where a prompt has kNoToken.
struct Embeddings {
  std::vector<int> indices;   // into the prompt, ascending
  std::vector<float> values;  // [indices.size(), hidden_size]
};

// Keeps KV alive between requests. A handle may be copied and dropped on any thread, but must not
// outlive the KvManager that made it.
class SessionKv;
using KvHandle = std::shared_ptr<SessionKv>;

// A sequence that no request is running, with KV for each of its tokens. Requests that continue or
// edit it leave it unchanged.
struct Snapshot {
  std::vector<Token> tokens;
  Provenance provenance;
  KvHandle kv;  // may be null if the tokens can rebuild it

  int size() const { return static_cast<int>(tokens.size()); }
  bool can_be_rebuilt() const { return provenance.CanRebuild(size()); }
};

}  // namespace kvrelay
