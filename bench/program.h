// What the programs that measure kvrelay have in common.
#pragma once

#include <absl/functional/function_ref.h>

#include <iostream>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/worker/options.h"

namespace kvrelay {

// Returns the workers' flags that have these names.
inline std::vector<Flag> SomeWorkerFlags(WorkerOptions& options,
                                         const std::set<std::string>& names) {
  std::vector<Flag> flags = WorkerFlags(options);
  std::erase_if(flags, [&](const Flag& flag) { return !names.contains(flag.name); });
  return flags;
}

// Parses the flags, calls `run`, and reports its failure under `name`. Returns the exit code.
inline int RunProgram(int argc, char** argv, const char* name, const char* description,
                      const std::vector<Flag>& flags, absl::FunctionRef<absl::Status()> run) {
  if (const std::optional<int> exit_code = ParseFlags(argc, argv, description, flags)) {
    return *exit_code;
  }
  const absl::Status status = run();
  if (!status.ok()) std::cerr << name << ": " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

}  // namespace kvrelay
