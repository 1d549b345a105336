#pragma once

#include <memory>

#include "common/model/config.h"
#include "common/model/model.h"
#include "kernels/backend.h"
#include "kernels/quantize.h"

namespace kvrelay {

// Llama 3's 8B shape, and a Llama that is small enough for the GPU emulation.
DecoderConfig LargeShape();
DecoderConfig TinyShape();

// A decoder of one of those shapes whose weights are noise in bf16, or that noise quantised.
std::unique_ptr<Model> CreateRandomModel(const DecoderConfig& config, WeightFormat format,
                                         Backend& backend);

}  // namespace kvrelay
