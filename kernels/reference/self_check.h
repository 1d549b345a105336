#pragma once

#include <optional>
#include <string>

#include "kernels/backend.h"

namespace kvrelay {

// Far above the rounding of float sums this short, and far below any real fault.
inline constexpr float kCpuTolerance = 1e-4F;

// Runs every op of `backend` and of the reference on a few small, awkward inputs. Describes the
// first disagreement, if there is one. If `backend` takes 16-bit activations, those are checked
// too, and such a result may be off by its own rounding in addition to `tolerance`.
std::optional<std::string> CheckAgainstReference(Backend& backend, float tolerance = kCpuTolerance);

// The same for attention alone, with the head size, the grouping, the page size and the KV type of
// one model. On a GPU those select among the kernels.
std::optional<std::string> CheckAttentionShape(Backend& backend, const AttentionSpec& spec,
                                               const KvGeometry& geometry, float tolerance);

// As CheckAgainstReference(), for two back ends that must agree exactly.
std::optional<std::string> CheckEqualResults(Backend& backend, Backend& other);

}  // namespace kvrelay
