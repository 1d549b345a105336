// For builds without NCCL's header.
#include <stdexcept>

#include "kernels/cuda/nccl_communicator.h"

namespace kvrelay::cuda {
namespace {

[[noreturn]] void Refuse() {
  throw std::runtime_error("this build has no NCCL transport; build it where nccl.h is installed");
}

}  // namespace

std::string NcclVersion() { Refuse(); }
std::unique_ptr<CommunicatorFactory> CreateNcclFactory(int /*device*/) { Refuse(); }

}  // namespace kvrelay::cuda
