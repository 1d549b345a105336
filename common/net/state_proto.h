// Conversions between state dicts and the messages of kv_state.proto.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <span>

#include "common/format/manifest.h"
#include "kvrelay/v1/kv_state.pb.h"

namespace kvrelay {

v1::KvManifest ToProto(const StateManifest& manifest);
// Converts a manifest from the network, and validates all of it.
absl::StatusOr<StateManifest> FromProto(const v1::KvManifest& proto);
// Converts only a manifest's geometry. It validates the version, the layers and the type, but not
// the page size.
absl::StatusOr<KvGeometry> GeometryOf(const v1::KvManifest& proto);

void AddRuns(std::span<const Positions::Run> runs,
             google::protobuf::RepeatedPtrField<v1::PositionRun>& proto);
std::vector<Positions::Run> FromProto(
    const google::protobuf::RepeatedPtrField<v1::PositionRun>& proto);

// Computes a chunk's checksum, which covers its address (layer, heads and slots) and its payload.
uint64_t ChunkChecksum(const v1::KvChunk& header, std::span<const char> payload);

// The `num_heads` of a layer's chunks: its KV heads, or its recurrent heads.
int ChunkHeads(const LayerShape& shape);

// Sets the address and the checksum of a chunk that holds every head. It leaves the payload unset.
void SealChunk(int layer, SlotRange slots, int num_heads, std::span<const char> payload,
               v1::KvChunk& chunk);

// Checks that the chunk holds every head and that its checksum is right.
absl::Status VerifyChunk(const v1::KvChunk& chunk, int num_heads);
// The same, with the heads of the chunk's layer. Coverage checks that there is such a layer.
absl::Status VerifyChunk(const v1::KvChunk& chunk, const KvGeometry& geometry);

}  // namespace kvrelay
