// Recognises the tensors that make up a quantised module in each scheme, and checks their shapes.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string>

#include "common/format/safetensors.h"
#include "common/model/quantized/module.h"
#include "common/model/quantized/scheme.h"

namespace kvrelay {

// Removes the tensors of quantised modules from `tensors`, and returns each module under the name
// that its weight has in a checkpoint of floats. The scales of activations and of the KV cache are
// removed too, because kvrelay rounds those in its own ways.
absl::StatusOr<std::map<std::string, QuantizedModule>> TakeQuantizedModules(
    const QuantizationScheme& scheme, std::map<std::string, Tensor>& tensors);

}  // namespace kvrelay
