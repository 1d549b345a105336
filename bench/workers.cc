#include "bench/workers.h"

#include <poll.h>

#include <random>

#include "bench/program.h"
#include "common/base/random.h"
#include "common/base/status.h"

namespace kvrelay {

std::vector<Token> RandomTokens(int num_tokens, int vocab_size) {
  std::mt19937_64 random(RandomBits());
  std::vector<Token> tokens(num_tokens);
  for (Token& token : tokens) token = random() % vocab_size;
  return tokens;
}

std::vector<Flag> PassedOnFlags(WorkerOptions& options, std::vector<std::string>& arguments) {
  std::vector<Flag> flags = SomeWorkerFlags(
      options, {"model", "device", "weights", "threads", "cpu-target", "activations", "kv-dtype",
                "kv-memory", "page-size", "prefill-chunk"});
  for (Flag& flag : flags) {
    flag.set = [&arguments, name = flag.name, set = flag.set](const std::string& value) {
      arguments.insert(arguments.end(), {"--" + name, value});
      return set(value);
    };
  }
  return flags;
}

absl::StatusOr<Address> Workers::Start(const std::string& program,
                                       std::vector<std::string> arguments) {
  arguments.insert(arguments.end(), {"--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--admin",
                                     "127.0.0.1:0", "--log-level", "warning"});
  arguments.insert(arguments.end(), shared_arguments_.begin(), shared_arguments_.end());
  std::error_code error;
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe", error);
  command::WorkerProcess& worker = processes_.emplace_front(self.parent_path() / program);
  KVRELAY_RETURN_IF_ERROR(worker.CheckInstalled());
  KVRELAY_RETURN_IF_ERROR(worker.Start(std::move(arguments)));
  while (!worker.ReadyLine()) {
    pollfd output{worker.output_fd(), POLLIN};
    if (output.fd < 0 || poll(&output, 1, kWorkerTimeout.count()) <= 0) {
      return Error(absl::StatusCode::kUnavailable, program, " did not start");
    }
    worker.ReadOutput();
  }
  KVRELAY_ASSIGN_OR_RETURN(const std::string address, worker.AddressOf("grpc"));
  return ParseAddress(address);
}

absl::StatusOr<Client> Workers::StartDecode(const std::optional<Address>& prefill,
                                            std::optional<DType> wire_dtype) {
  // A lone comma is an empty list, which overrides any in the environment.
  KVRELAY_ASSIGN_OR_RETURN(
      const Address address,
      Start("kvrelay-decode",
            {"--prefill", prefill ? prefill->ToString() : ",", "--remote-prefill-min", "0",
             "--wire-dtype", std::string(wire_dtype ? NameOf(*wire_dtype) : "auto"), "--state-dir",
             "off"}));
  return Client::Connect(address.ToString(), {.timeout = kWorkerTimeout});
}

absl::StatusOr<v1::GenerateResponse> FirstToken(const Client& client, int num_tokens,
                                                int vocab_size, bool is_remote) {
  const std::vector<Token> tokens = RandomTokens(num_tokens, vocab_size);
  v1::GenerateRequest request;
  request.mutable_token_ids()->mutable_ids()->Add(tokens.begin(), tokens.end());
  request.mutable_sampling()->set_temperature(0);
  request.mutable_stopping()->set_max_tokens(1);
  KVRELAY_ASSIGN_OR_RETURN(v1::GenerateResponse response, client.Generate(request));
  const v1::Usage& usage = response.usage();
  if (usage.cached_tokens() != 0 || usage.remote_tokens() != (is_remote ? num_tokens - 1 : 0)) {
    return Error(absl::StatusCode::kAborted,
                 "a prompt was not computed where it should be: ", usage.ShortDebugString());
  }
  return response;
}

}  // namespace kvrelay
