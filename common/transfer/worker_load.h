#pragma once

#include "common/engine/engine.h"
#include "kvrelay/v1/load.pb.h"

namespace kvrelay {

// It does not wait for the engine thread.
v1::WorkerLoad LoadOf(const Engine& engine);

}  // namespace kvrelay
