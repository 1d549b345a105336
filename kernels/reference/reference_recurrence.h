#pragma once

#include <memory>

#include "kernels/recurrence.h"

namespace kvrelay {

// Plain loops over a HostStateStore, with sums in double.
std::unique_ptr<Recurrence> CreateReferenceRecurrence(const RecurrentShape& shape);

}  // namespace kvrelay
