#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/status.h"
#include "common/base/units.h"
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

std::vector<Flag> SessionFlags(SessionOptions& sessions) {
  const auto folder = [](const std::string& text) { return absl::StatusOr<std::string>(text); };
  const auto seconds = [](const std::string& text) -> absl::StatusOr<double> {
    double value = 0;
    if (absl::SimpleAtod(text, &value) && value >= 0 && value <= kMaxTtlSeconds) return value;
    return InvalidArgument("\"", text, "\" is not a number of seconds");
  };
  return {ParsedFlag("state-dir", "FOLDER", sessions.state_dir, folder,
                     "Where sessions are kept, so that they outlive the worker"),
          IntFlag("max-sessions", sessions.max_sessions, 0, 1 << 20, "Sessions at one time"),
          ParsedFlag("session-ttl", "SECONDS", sessions.ttl_seconds, seconds,
                     "How long a session outlives its last change, unless it says otherwise "
                     "(default 0: for ever)"),
          ParsedFlag(
              "session-memory", "SIZE", sessions.memory_bytes, ParseBytes,
              "Without --state-dir, the KV that edited and imported sessions may hold (default a "
              "quarter of the memory limit)")};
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
  flags.push_back(TextFlag("served-model-name", "NAME", options.served_model_name,
                           "The model's name in the OpenAI API (default --model)"));
  flags.push_back(WireDTypeFlag(remote.wire_dtype));
  flags.push_back(ChoiceFlag("history-upload", {"on", "off"},
                             "Whether a prefill worker that lacks a session's KV is sent it",
                             [&](int index) { remote.uploads_history = index == 0; }));
  SessionOptions sessions{.memory_bytes = options.resources.memory_bytes / 4};
  std::ranges::move(SessionFlags(sessions), std::back_inserter(flags));
  if (const std::optional<int> exit_code =
          ParseFlags(argc, argv, "kvrelay's decode worker: generates text for clients.", flags)) {
    return *exit_code;
  }

  const auto load_role = [&](const std::filesystem::path& folder) -> absl::StatusOr<RoleFactory> {
    KVRELAY_ASSIGN_OR_RETURN(auto encoder, PromptEncoder::Load(folder));
    return DecodeRoleFactory(std::move(encoder), remote, sessions);
  };
  return RunWorker({"kvrelay-decode", CreateBackend, load_role}, options);
}

}  // namespace
}  // namespace kvrelay

int main(int argc, char** argv) { return kvrelay::Main(argc, argv); }
