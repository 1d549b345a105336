#pragma once

#include <memory>

#include "common/worker/worker.h"

namespace kvrelay {

// Serves kvrelay.v1.PrefillService.
std::unique_ptr<Role> CreatePrefillRole(const RoleContext& context);

}  // namespace kvrelay
