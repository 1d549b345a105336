#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "kvrelay/v1/kv_state.pb.h"

struct XXH3_state_s;

namespace kvrelay {

// Computes a chunk's checksum from its address (layer, heads and slots) and its payload, which may
// be added in any number of pieces.
class ChunkHasher {
 public:
  explicit ChunkHasher(const v1::KvChunk& header);

  void Add(std::string_view bytes);
  uint64_t checksum() const;

 private:
  const std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace kvrelay
