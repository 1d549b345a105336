#include "client/command/doctor.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <filesystem>

#include "client/command/text_output.h"
#include "common/base/json.h"
#include "common/base/resource_limits.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/base/version.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"

namespace kvrelay::command {
namespace {

// The size of /dev/shm in a container that has not asked for more.
constexpr uintmax_t kSmallSharedMemoryBytes = 64 << 20;

struct Section {
  const char* title;
  std::vector<std::pair<std::string, Finding>> lines;
};

Finding Cpu() {
  const ResourceLimits limits = DetectResourceLimits();
  const CpuBackendResult result = CreateCpuBackend({.activations = DType::kBF16});
  if (!result.backend) return {absl::StrJoin(result.problems, "; ")};
  return {Cat(result.backend->name(), ", ", limits.num_cpus, " CPUs, ",
              FormatBytes(limits.memory_bytes)),
          true};
}

Finding NcclTransport(const CudaSurvey& cuda) {
  const auto num_gpus = std::ranges::count(cuda.devices, true, &Finding::is_usable);
  if (num_gpus == 0) return {"it needs a GPU"};
  if (!cuda.nccl.is_usable) return cuda.nccl;
  std::string text =
      num_gpus == 1 ? "with a peer on another machine" : "with a peer on another GPU";
  std::error_code error;
  if (std::filesystem::space("/dev/shm", error).capacity <= kSmallSharedMemoryBytes) {
    text += "; /dev/shm has 64 MiB or less, so the probe may fail";
  }
  return {text, true};
}

std::vector<Section> Examine() {
  const CudaSurvey cuda = SurveyCuda();
  Section versions{"versions",
                   {{"kvrelay", {Cat(Version()), true}},
                    {"grpc", {grpc::Version(), true}},
                    {"cuda", cuda.runtime}}};
  if (HasCudaBackend()) {
    versions.lines.insert(versions.lines.end(),
                          {{"driver", cuda.driver}, {"cublas", cuda.cublas}, {"nccl", cuda.nccl}});
  }
  Section devices{"devices", {{"cpu", Cpu()}}};
  for (size_t i = 0; i < cuda.devices.size(); ++i)
    devices.lines.emplace_back(Cat("cuda:", i), cuda.devices[i]);
  return {versions,
          devices,
          {"transports", {{"grpc", {"with any peer", true}}, {"nccl", NcclTransport(cuda)}}}};
}

}  // namespace

absl::Status Doctor(bool json) {
  Json object;
  std::string text;
  for (const Section& section : Examine()) {
    text += Cat(section.title, "\n");
    for (const auto& [name, finding] : section.lines) {
      object[section.title][name] = {{"usable", finding.is_usable}, {"detail", finding.text}};
      text +=
          absl::StrFormat("  %-8s %-4s %s\n", name, finding.is_usable ? "ok" : "no", finding.text);
    }
  }
  return Print(json ? object.dump() + "\n" : text);
}

}  // namespace kvrelay::command
