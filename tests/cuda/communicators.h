#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <stdexcept>

#include "kernels/accelerator.h"
#include "kernels/backend.h"
#include "kernels/communicator.h"

namespace kvrelay {

// Null if the machine or the build lacks NCCL. The test is then marked as skipped, and must return.
inline std::unique_ptr<CommunicatorFactory> LoadLinksOrSkip(Backend& backend) {
  try {
    return backend.accelerator()->CreateCommunicatorFactory();
  } catch (const std::runtime_error& error) {
    [&] { GTEST_SKIP() << error.what(); }();  // the macro returns void
    return nullptr;
  }
}

}  // namespace kvrelay
