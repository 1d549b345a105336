#pragma once

#include <absl/status/statusor.h>

#include <stop_token>

#include "common/engine/engine.h"

namespace kvrelay {

// Waits its turn among the requests for `num_pages` unwritten pages, which the pool must have.
// Blocks, so it is not for the engine thread.
absl::StatusOr<PinnedPages> ReservePages(Engine& engine, int num_pages, std::stop_token cancel,
                                         Urgency urgency = {}, Tenant tenant = kNoTenant);

}  // namespace kvrelay
