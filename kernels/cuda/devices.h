// What the machine has, without starting a back end. A failure throws std::runtime_error.
#pragma once

#include <cstdint>
#include <string>

namespace kvrelay::cuda {

struct DeviceInfo {
  std::string name;
  std::string uuid;
  int compute_capability = 0;  // 80 for sm_80
  int num_processors = 0;
  int64_t memory_bytes = 0;
};

// Whether NVIDIA's driver is installed and sees a GPU, usable or not. Never throws.
bool IsGpuPresent();

int CountDevices();
DeviceInfo DescribeDevice(int device);

// Of CUDA, such as "13.0".
std::string DriverVersion();
std::string RuntimeVersion();

}  // namespace kvrelay::cuda
