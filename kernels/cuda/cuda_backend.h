// The back end for NVIDIA GPUs. docs/gpu.md gives its layouts, and docs/test-status.md says how far
// it has been tested.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace kvrelay {

struct CudaBackendResult {
  std::unique_ptr<Backend> backend;  // null if the device cannot be used
  std::string problem;               // why not
  bool is_gpu_present = false;       // whether the machine has any GPU, usable or not
};

// A callback for failures that the back end works around, at a cost in speed.
using CudaWarner = void (*)(const std::string& message);

// The device is used only after a check of every op against the reference. A failure of the device
// later on throws std::runtime_error.
CudaBackendResult CreateCudaBackend(int device, CudaWarner warn = nullptr);

// Whether this build has the back end at all.
bool HasCudaBackend();

// The GPUs that this process may use. It is 0 if CUDA does not start.
int CountGpus();

// A fact about this machine, or the reason why it is unknown.
struct Finding {
  std::string text;
  bool is_usable = false;
};

struct CudaSurvey {
  Finding runtime;
  Finding driver;
  Finding cublas;
  Finding nccl;
  std::vector<Finding> devices;  // Each has been checked against the reference.
};

CudaSurvey SurveyCuda();

}  // namespace kvrelay
