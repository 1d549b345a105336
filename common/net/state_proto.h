// State dicts to and from the messages of kv_state.proto.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <span>

#include "common/format/manifest.h"
#include "kvrelay/v1/kv_state.pb.h"

namespace kvrelay {

v1::KvManifest ToProto(const StateManifest& manifest);
// Validates all of it.
absl::StatusOr<StateManifest> FromProto(const v1::KvManifest& proto);

void AddRuns(std::span<const Positions::Run> runs,
             google::protobuf::RepeatedPtrField<v1::PositionRun>& proto);
std::vector<Positions::Run> FromProto(
    const google::protobuf::RepeatedPtrField<v1::PositionRun>& proto);

// Covers the chunk's address as well as its payload.
uint64_t ChunkChecksum(const v1::KvChunk& header, std::span<const char> payload);

// Sets all but the payload of a chunk of every head.
void SealChunk(int layer, SlotRange slots, int num_heads, std::span<const char> payload,
               v1::KvChunk& chunk);

// Checks that the chunk holds every head, and its checksum.
absl::Status VerifyChunk(const v1::KvChunk& chunk, int num_heads);

}  // namespace kvrelay
