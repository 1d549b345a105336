// What the two sides of a hand-off must agree on: versions, the manifest and chunks.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <span>

#include "common/engine/page_loan.h"
#include "common/model/model.h"
#include "common/transfer/staging.h"
#include "kvrelay/v1/kv_state.pb.h"

namespace kvrelay {

inline constexpr int kProtocolVersion = 1;

// FAILED_PRECONDITION, naming each field that differs.
absl::Status CheckFingerprints(const Fingerprint& prefill, const Fingerprint& decode);

// `other` if a token takes fewer bytes in it, and otherwise `preferred`.
DType Smaller(const KvGeometry& geometry, DType preferred, DType other);

// Describes the KV of `tokens`, a single sequence, whose chunks will come as `wire_dtype`.
v1::KvManifest MakeManifest(const Fingerprint& fingerprint, const KvGeometry& geometry,
                            DType wire_dtype, std::span<const Token> tokens);

// Checks that a manifest describes exactly the KV that was asked for. Returns the chunks' type.
absl::StatusOr<DType> CheckManifest(const v1::KvManifest& manifest, const Fingerprint& fingerprint,
                                    const KvGeometry& geometry, std::span<const Token> tokens);

// The size of the next chunk when the positions [first, end) are to go. Chunks are about equal, and
// are cut between the strips of 16 tokens that pages move fastest.
int ChunkTokens(int first, int end, int max_tokens);

// Covers the chunk's address as well as its payload.
uint64_t ChunkChecksum(const v1::KvChunk& header, std::span<const char> payload);

// Fills `payload`, which has the slots' size as `wire_dtype`. Returns the rest of the chunk.
v1::KvChunk GatherChunk(const KvStore& store, const KvSlots& slots, DType wire_dtype,
                        const Staged& payload);

// Verifies the chunk's shape and checksum and only then writes it. The caller has checked that its
// layer and positions lie within the loan.
absl::Status ScatterChunk(const v1::KvChunk& chunk, DType wire_dtype, const PageLoan& pages);

}  // namespace kvrelay
