// For builds without NCCL's header.
#include <stdexcept>

#include "kernels/cuda/nccl_communicator.h"

namespace kvrelay::cuda {
namespace {

[[noreturn]] void Refuse() {
  throw std::runtime_error("this build has no NCCL; build it where nccl.h is installed");
}

}  // namespace

std::string NcclVersion() { Refuse(); }
std::unique_ptr<CommunicatorFactory> CreateNcclFactory(int /*device*/) { Refuse(); }
std::vector<std::unique_ptr<Collectives>> CreateNcclCollectives(
    std::span<const Stream* const> /*streams*/) {
  Refuse();
}

}  // namespace kvrelay::cuda
