#pragma once

#include <memory>
#include <vector>

#include "kernels/backend.h"

namespace kvrelay {

// A mixer for tensors on `device`. The weights of the first `num_host_layers` of `layers` are on
// `host` instead, so their rows make a round trip, which no graph can record.
std::unique_ptr<ExpertMixer> CreateSplitExpertMixer(Backend& device, Backend& host,
                                                    const std::vector<ExpertLayer>& layers,
                                                    int num_host_layers);

}  // namespace kvrelay
