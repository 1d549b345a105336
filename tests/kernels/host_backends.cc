// The contract suite's back ends that run on this processor.
#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/backend_fixture.h"

namespace kvrelay {

std::vector<std::string> BackendNames() {
  std::vector<std::string> names = CpuTargets();
  names.emplace_back("reference");
  return names;
}

std::unique_ptr<Backend> CreateNamedBackend(const std::string& name, int num_threads,
                                            std::string& /*absence*/) {
  if (name == "reference") return CreateReferenceBackend();
  CpuBackendResult result = CreateCpuBackend({num_threads, name});
  for (const std::string& problem : result.problems) ADD_FAILURE() << problem;
  return std::move(result.backend);
}

}  // namespace kvrelay
