#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/collectives.h"
#include "kernels/communicator.h"
#include "kernels/cuda/runtime.h"

namespace kvrelay::cuda {

// All load NCCL, and throw std::runtime_error if the machine or the build lacks it.
std::string NcclVersion();
std::unique_ptr<CommunicatorFactory> CreateNcclFactory(int device);
// An end for each of the streams, which must outlive them.
std::vector<std::unique_ptr<Collectives>> CreateNcclCollectives(
    std::span<const Stream* const> streams);

}  // namespace kvrelay::cuda
