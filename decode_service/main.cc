#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include "common/base/status.h"
#include "common/worker/devices.h"
#include "common/worker/run.h"
#include "decode_service/decode_role.h"

namespace kvrelay {
namespace {

absl::StatusOr<std::vector<Address>> ParseAddressList(const std::string& text) {
  std::vector<Address> addresses;
  for (const absl::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    KVRELAY_ASSIGN_OR_RETURN(addresses.emplace_back(),
                             ParseAddress(std::string(absl::StripAsciiWhitespace(item))));
  }
  return addresses;
}

int Main(int argc, char** argv) {
  WorkerOptions options;
  options.listen.port = 7100;
  RemotePrefillOptions remote;
  std::vector<Flag> flags = WorkerFlags(options);
  flags.push_back(ParsedFlag("prefill", "HOST:PORT,...", remote.workers, ParseAddressList,
                             "Prefill workers; without any, this worker serves alone"));
  flags.push_back(IntFlag("remote-prefill-min", remote.min_tokens, 0, 1 << 30,
                          "Uncached tokens from which prefill goes remote; 0 means always"));
  flags.push_back(SecondsFlag("prefill-timeout", remote.queue_timeout,
                              "How long a live prefill worker may take to send the next KV"));
  flags.push_back(WireDTypeFlag(remote.wire_dtype));
  if (const std::optional<int> exit_code =
          ParseFlags(argc, argv, "kvrelay's decode worker: generates text for clients.", flags)) {
    return *exit_code;
  }

  const auto load_role = [&](const std::filesystem::path& folder) -> absl::StatusOr<RoleFactory> {
    KVRELAY_ASSIGN_OR_RETURN(auto encoder, PromptEncoder::Load(folder));
    return DecodeRoleFactory(std::move(encoder), remote);
  };
  return RunWorker({"kvrelay-decode", CreateBackend, load_role}, options);
}

}  // namespace
}  // namespace kvrelay

int main(int argc, char** argv) { return kvrelay::Main(argc, argv); }
