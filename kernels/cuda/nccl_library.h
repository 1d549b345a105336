// The functions of NCCL that kvrelay calls.
#pragma once

#include <nccl.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "kernels/cuda/shared_library.h"

namespace kvrelay::cuda {

struct NcclLibrary {
  static const NcclLibrary& Get() {
    static const NcclLibrary library;
    return library;
  }

  const SharedLibrary file{"libnccl.so." + std::to_string(NCCL_MAJOR), "ncclGetVersion"};
  KVRELAY_IMPORT(get_version, ncclGetVersion);
  KVRELAY_IMPORT(get_error_string, ncclGetErrorString);
  KVRELAY_IMPORT(get_last_error, ncclGetLastError);
  KVRELAY_IMPORT(get_unique_id, ncclGetUniqueId);
  KVRELAY_IMPORT(init, ncclCommInitRankConfig);
  KVRELAY_IMPORT(init_all, ncclCommInitAll);
  KVRELAY_IMPORT(get_state, ncclCommGetAsyncError);
  KVRELAY_IMPORT(send, ncclSend);
  KVRELAY_IMPORT(receive, ncclRecv);
  KVRELAY_IMPORT(all_reduce, ncclAllReduce);
  KVRELAY_IMPORT(broadcast, ncclBroadcast);
  KVRELAY_IMPORT(abort, ncclCommAbort);
};

// Returns whether the call is done, as opposed to in progress.
inline bool CheckNccl(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
  const NcclLibrary& nccl = NcclLibrary::Get();
  const std::string detail = nccl.get_last_error(nullptr);
  throw std::runtime_error(std::string("NCCL: ") + nccl.get_error_string(result) +
                           (detail.empty() ? "" : ": " + detail));
}

// It aborts, because ncclCommDestroy() would wait for the peers.
struct AbortNccl {
  void operator()(ncclComm_t communicator) const { NcclLibrary::Get().abort(communicator); }
};
using NcclHandle = std::unique_ptr<ncclComm, AbortNccl>;

}  // namespace kvrelay::cuda
