#pragma once

#include <optional>
#include <string>

#include "kernels/backend.h"

namespace kvrelay {

// Runs every op of `backend` and of the reference on a few small, awkward inputs. Describes the
// first disagreement, if there is one.
std::optional<std::string> CheckAgainstReference(Backend& backend);

}  // namespace kvrelay
