// Moves a chunk's payload out of pages and into them, and hashes it in the same pass.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "common/net/chunk_hasher.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// A store gathers and scatters fastest in whole strips of this many tokens.
inline constexpr int kStripTokens = 16;

// Fills `payload`, which has the slots' size as `dtype`, and adds it to `hasher`.
void GatherAndHash(KvStore& pool, KvSlots slots, DType dtype, char* payload, ChunkHasher& hasher);

// Writes a payload to `slots`, and adds it to `hasher`. Its pieces may be cut anywhere, and must
// add up to the slots' size as `dtype`. Bytes that the store needs side by side are first joined in
// `scratch`, which the caller should keep for the next chunk.
void HashAndScatter(std::span<const std::string_view> pieces, DType dtype, KvSlots slots,
                    KvStore& pool, ChunkHasher& hasher, std::string& scratch);

}  // namespace kvrelay
