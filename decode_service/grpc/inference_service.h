#pragma once

#include <memory>
#include <vector>

#include "common/worker/worker.h"
#include "decode_service/routing/worker_list.h"
#include "decode_service/serving/serving.h"

namespace grpc {
class Service;
}

namespace kvrelay {

inline constexpr char kInferenceServiceName[] = "kvrelay.v1.InferenceService";

// The result must outlive the calls on the threads of `serving`. `prefill_workers` are only
// reported.
std::unique_ptr<grpc::Service> CreateInferenceService(Serving& serving, WorkerList& workers,
                                                      const RoleContext& context,
                                                      std::vector<Address> prefill_workers);

}  // namespace kvrelay
