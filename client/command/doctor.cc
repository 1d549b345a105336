#include "client/command/doctor.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <filesystem>

#include "client/command/text_output.h"
#include "client/command/worker_table.h"
#include "common/base/json.h"
#include "common/base/resource_limits.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/base/version.h"
#include "common/net/address.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"

namespace kvrelay::command {
namespace {

// The size of /dev/shm in a container that has not asked for more.
constexpr uintmax_t kSmallSharedMemoryBytes = 64 << 20;

constexpr std::chrono::seconds kWorkerTimeout(10);

using NamedFinding = std::pair<std::string, Finding>;

struct Section {
  const char* title;
  std::vector<NamedFinding> lines;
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

std::vector<Section> ExamineMachine() {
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

// The worker at `target`, and those that it calls.
std::vector<NamedFinding> ExamineWorker(const std::string& target, ClientOptions options) {
  options.retry_timeout = {};
  options.timeout = options.timeout.value_or(kWorkerTimeout);
  const absl::StatusOr<Client> client = Client::Connect(target, options);
  const absl::StatusOr<v1::ListWorkersResponse> list =
      client.ok() ? WorkersOf(*client) : client.status();
  if (!list.ok()) return {{target, {MessageOf(list.status())}}};
  std::vector<NamedFinding> lines;
  for (const v1::WorkerState& worker : list->workers()) {
    lines.push_back({worker.address(), {DescribeWorker(worker, list->workers(0)), worker.up()}});
  }
  return lines;
}

// A worker that several targets call has one line. It is down if any of them finds it so.
absl::StatusOr<Section> ExamineWorkers(const std::string& targets, const ClientOptions& options) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Address> addresses, ParseAddressList(targets));
  if (addresses.empty()) return InvalidArgument("--target names no worker");
  Section section{"workers"};
  for (const Address& address : addresses) {
    for (const NamedFinding& line : ExamineWorker(address.ToString(), options)) {
      const auto known = std::ranges::find(section.lines, line.first, &NamedFinding::first);
      if (known == section.lines.end()) {
        section.lines.push_back(line);
      } else if (!line.second.is_usable) {
        *known = line;
      }
    }
  }
  return section;
}

absl::Status PrintSections(const std::vector<Section>& sections, bool json) {
  Json object;
  std::string text;
  for (const Section& section : sections) {
    text += Cat(section.title, "\n");
    int width = 8;
    for (const NamedFinding& line : section.lines)
      width = std::max(width, static_cast<int>(line.first.size()));
    for (const auto& [name, finding] : section.lines) {
      object[section.title][name] = {{"usable", finding.is_usable}, {"detail", finding.text}};
      text += absl::StrFormat("  %-*s %-4s %s\n", width, name, finding.is_usable ? "ok" : "no",
                              finding.text);
    }
  }
  return Print(json ? object.dump() + "\n" : text);
}

}  // namespace

absl::Status Doctor(const Options& options) {
  std::vector<Section> sections = ExamineMachine();
  if (!options.target) return PrintSections(sections, options.json);
  KVRELAY_ASSIGN_OR_RETURN(const Section workers, ExamineWorkers(*options.target, options.client));
  sections.push_back(workers);
  KVRELAY_RETURN_IF_ERROR(PrintSections(sections, options.json));
  const auto num_down = std::ranges::count_if(
      workers.lines, [](const NamedFinding& line) { return !line.second.is_usable; });
  if (num_down == 0) return absl::OkStatus();
  return Error(absl::StatusCode::kUnavailable, "workers that cannot be used: ", num_down, " of ",
               workers.lines.size());
}

}  // namespace kvrelay::command
