#pragma once

#include <memory>

#include "common/model/config.h"
#include "common/model/model.h"

namespace kvrelay {

// Llama 3's 8B shape, and one of the same build that an emulation can run.
DecoderConfig LargeShape();
DecoderConfig TinyShape();

// A decoder of that shape whose weights are noise in bf16, or that noise quantised.
std::unique_ptr<Model> CreateRandomModel(const DecoderConfig& config, WeightFormat format,
                                         Backend& backend);

}  // namespace kvrelay
