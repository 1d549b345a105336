// The answers to GetModelInfo and GetCacheStats. Neither function blocks.
#pragma once

#include <span>

#include "common/worker/worker.h"
#include "decode_service/serving/serving.h"
#include "kvrelay/v1/inference.pb.h"

namespace kvrelay {

void DescribeModel(const RoleContext& context, const Serving& serving,
                   std::span<const Address> prefill_workers, v1::GetModelInfoResponse& response);

void DescribeCache(const Engine& engine, v1::GetCacheStatsResponse& response);

}  // namespace kvrelay
