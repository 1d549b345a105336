#include "common/worker/devices.h"
#include "common/worker/run.h"
#include "prefill_service/prefill_role.h"

int main(int argc, char** argv) {
  kvrelay::WorkerOptions options;
  options.listen.port = 7101;
  if (const std::optional<int> exit_code = kvrelay::ParseFlags(
          argc, argv, "kvrelay's prefill worker: computes prompts' KV for decode workers.",
          kvrelay::WorkerFlags(options))) {
    return *exit_code;
  }
  const auto load_role = [](const kvrelay::ModelFiles&) {
    return kvrelay::RoleFactory(kvrelay::CreatePrefillRole);
  };
  return kvrelay::RunWorker({"kvrelay-prefill", kvrelay::CreateBackend, load_role}, options);
}
