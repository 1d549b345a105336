// The contract suite's back ends that run on this processor.
#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/backend_fixture.h"

namespace kvrelay {

std::vector<std::string> BackendNames() {
  std::vector<std::string> names = CpuTargets();
  // One target for each way to multiply bf16 inputs. EqualBitsTest holds the others to their bits.
  for (const std::string& name : CpuTargets()) {
    if (name.ends_with("_bf16") || name == CpuTargets().back())
      names.push_back(name + std::string(kRoundingSuffix));
  }
  names.emplace_back("reference");
  return names;
}

std::unique_ptr<Backend> CreateNamedBackend(const std::string& name, int num_threads,
                                            std::string& /*absence*/) {
  if (name == "reference") return CreateReferenceBackend();
  CpuBackendResult result = CreateCpuBackend(
      {.num_threads = num_threads,
       .target = name.substr(0, name.find(kRoundingSuffix)),
       .activations = name.ends_with(kRoundingSuffix) ? DType::kBF16 : DType::kF32});
  for (const std::string& problem : result.problems) ADD_FAILURE() << problem;
  return std::move(result.backend);
}

}  // namespace kvrelay
