// What the two halves of the emulated NCCL share.
#pragma once

#include <cstdlib>
#include <memory>
#include <string_view>

namespace kvrelay::emulation {

struct LinkEnd;
struct Group;

// Whether KVRELAY_EMULATED_NCCL names this fault.
inline bool IsFault(std::string_view name) {
  const char* const fault = std::getenv("KVRELAY_EMULATED_NCCL");
  return fault != nullptr && fault == name;
}

}  // namespace kvrelay::emulation

// A communicator is either one end of a link between processes, or one rank of a group.
struct ncclComm {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<kvrelay::emulation::LinkEnd> end;
  std::shared_ptr<kvrelay::emulation::Group> group;
  int rank = 0;
};
