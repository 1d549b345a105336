#pragma once

#include <memory>
#include <string>

#include "kernels/device_link.h"

namespace kvrelay::cuda {

// Both load NCCL, and throw std::runtime_error if the machine or the build lacks it.
std::string NcclVersion();
std::unique_ptr<LinkFactory> CreateNcclLinks(int device);

}  // namespace kvrelay::cuda
