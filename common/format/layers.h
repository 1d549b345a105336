// The layers of a state dict: their limits, and the version of the format that they call for.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/kv_store.h"

namespace kvrelay {

// The most layers in a state dict, heads in a layer, and elements in a head.
inline constexpr int kMaxStateExtent = 1 << 14;

// A state dict is written in version 1 if its layers are all alike, so that earlier releases can
// read it, and otherwise in version 2.
int StateVersionOf(const KvGeometry& geometry);
// Refuses a version that this release cannot read.
absl::Status CheckStateVersion(int version);

// Checks that each layer is of one kind and within the limits, and that at least one has keys and
// values. After that, TokenBytes() is positive, and neither it nor StateBytes() can overflow.
absl::Status CheckLayers(const KvGeometry& geometry);
// KvGeometry::SetLayers(), for shapes that come from a file or from the network.
absl::Status SetCheckedLayers(std::vector<LayerShape> shapes, KvGeometry& geometry);

// A phrase for error messages, such as "30 layers of 3 KV heads of 64".
std::string DescribeLayers(const KvGeometry& geometry);

// Refuses a value outside [low, high], naming its field.
absl::Status RequireWithin(std::string_view field, int64_t value, int64_t low, int64_t high);

}  // namespace kvrelay
