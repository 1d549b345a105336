// Turns a GGUF file's metadata back into the config.json that it was converted from, so that each
// architecture is described in one place, families/.
#pragma once

#include <absl/status/statusor.h>

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "common/format/gguf/header.h"

namespace kvrelay::gguf {

// It needs only the header, so RoPE's factors, which GGUF keeps in tensors, are left at 1. Errors
// start with `origin`.
absl::StatusOr<nlohmann::json> MakeConfigJson(const Header& header, const std::string& origin);

// Whether the converter has reordered each head's queries and keys, so that RoPE turns neighbours
// and not the two halves.
bool HasInterleavedRope(const Header& header);

}  // namespace kvrelay::gguf
