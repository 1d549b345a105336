#pragma once

#include <memory>
#include <string>

#include "kernels/communicator.h"

namespace kvrelay::cuda {

// Both load NCCL, and throw std::runtime_error if the machine or the build lacks it.
std::string NcclVersion();
std::unique_ptr<CommunicatorFactory> CreateNcclFactory(int device);

}  // namespace kvrelay::cuda
