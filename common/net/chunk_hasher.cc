#include "common/net/chunk_hasher.h"

#include <xxhash.h>
// Where xxHash has this header, it redirects XXH3's functions to versions that pick the widest
// SIMD.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include "common/base/check.h"

namespace kvrelay {

ChunkHasher::ChunkHasher(const v1::KvChunk& header)
    : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  const int32_t address[] = {header.layer(), header.first_head(), header.num_heads(),
                             header.first_position(), header.num_tokens()};
  const uint64_t seed = XXH3_64bits(address, sizeof address);
  KVRELAY_CHECK(XXH3_64bits_reset_withSeed(state_.get(), seed) == XXH_OK);
}

void ChunkHasher::Add(std::string_view bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

uint64_t ChunkHasher::checksum() const { return XXH3_64bits_digest(state_.get()); }

}  // namespace kvrelay
