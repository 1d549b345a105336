#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/runtime/speculation/draft_tree.h"
#include "common/worker/devices.h"
#include "common/worker/run.h"
#include "decode_service/decode_role.h"
#include "decode_service/http/page/document.h"
#include "decode_service/http_protocols.h"
#include "decode_service/migration/loading_peer.h"
#include "decode_service/serving/generation_config.h"
#include "decode_service/sessions/state_folder.h"

namespace kvrelay {
namespace {

constexpr int kDefaultDraftTokens = 15;

// What the command line sets, beyond the options that both kinds of worker have.
struct DecodeOptions {
  RemotePrefillOptions remote;
  std::vector<Address> peers;
  SessionOptions sessions;
  std::string state_dir;
  std::optional<TokenGap> token_gap;  // Absent means auto.
};

absl::StatusOr<double> ParseTtl(const std::string& text) {
  double value = 0;
  if (absl::SimpleAtod(text, &value) && value >= 0 && value <= kMaxTtlSeconds) return value;
  return InvalidArgument("\"", text, "\" is not a number of seconds");
}

absl::StatusOr<std::optional<TokenGap>> ParseTokenGap(const std::string& text) {
  if (text == "auto") return std::nullopt;
  if (text == "off") return TokenGap();
  double seconds = 0;
  if (absl::SimpleAtod(text, &seconds) && seconds >= 1e-4 && seconds <= 3600) {
    return TokenGap{.fixed = FromSeconds(seconds)};
  }
  return InvalidArgument("\"", text, "\" is not auto, off, or from 0.0001 to 3600 seconds");
}

std::vector<Flag> DecodeFlags(WorkerOptions& worker, DecodeOptions& decode) {
  RemotePrefillOptions& remote = decode.remote;
  SessionOptions& sessions = decode.sessions;
  return {
      ParsedFlag("prefill", "HOST:PORT,...", remote.workers, ParseAddressList,
                 "Prefill workers, or DNS names of many; without any, this worker serves alone"),
      ParsedFlag("peers", "HOST:PORT,...", decode.peers, ParseAddressList,
                 "Decode workers that share their sessions, prefixes and spare time with this one, "
                 "which may be among them"),
      SecondsFlag("resolve-period", worker.resolve_period,
                  "How often the names in --prefill and --peers are looked up"),
      TextFlag("api-keys-file", "FILE", worker.api_keys_file,
               "Keys of which a client must have one: a line is KEY or KEY OWNER"),
      IntFlag("remote-prefill-min", remote.min_tokens, 0, 1 << 30,
              "Uncached tokens from which other workers may help with a prompt; with 0, a prefill "
              "worker computes all of every prompt"),
      ParsedFlag(
          "token-gap", "auto|off|SECONDS", decode.token_gap, ParseTokenGap,
          "The time between a stream's tokens that prompts must leave room for (default auto: "
          "with --prefill, 1.35 times a step without prompts; otherwise off)"),
      SecondsFlag("prefill-timeout", remote.queue_timeout,
                  "How long a live prefill worker may take to send the next KV"),
      TextFlag("served-model-name", "NAME", worker.served_model_name,
               "The model's name in the HTTP APIs (default --model)"),
      IntFlag("draft-tokens", worker.engine.max_drafts, 0, kMaxDraftTokens,
              "The most drafts of a sequence in a step; 0 turns speculation off"),
      TextFlag("draft-model", "MODEL", worker.draft_model,
               "A small model to draft with, where look-up has little to offer"),
      WireDTypeFlag(remote.wire_dtype),
      ChoiceFlag("history-upload", {"on", "off"},
                 "Whether a prefill worker that lacks a session's KV is sent it",
                 [&remote](int index) { remote.uploads_history = index == 0; }),
      TextFlag("state-dir", "FOLDER|off", decode.state_dir,
               "Where sessions are kept (default a folder in $XDG_STATE_HOME/kvrelay or "
               "~/.local/state/kvrelay); off keeps them in memory only"),
      IntFlag("max-sessions", sessions.max_sessions, 0, 1 << 20, "Sessions at one time"),
      ParsedFlag("session-ttl", "SECONDS", sessions.ttl_seconds, ParseTtl,
                 "How long a session outlives its last change, unless it says otherwise "
                 "(default 0: for ever)"),
      ParsedFlag("session-memory", "SIZE", sessions.memory_bytes, ParseBytes,
                 "With --state-dir off, the KV that edited and imported sessions may hold (default "
                 "a quarter of the memory limit)"),
      IntFlag("max-responses", sessions.responses.max_count, 0, 1 << 20,
              "Stored responses of /v1/responses at one time; 0 stores none"),
      ParsedFlag("response-ttl", "SECONDS", sessions.responses.ttl_seconds, ParseTtl,
                 "How long a response is stored (default 86400; 0 means for ever)"),
      ParsedFlag("response-memory", "SIZE", sessions.responses.memory_bytes, ParseBytes,
                 "The texts and tokens that stored responses may hold (default 256MiB)")};
}

// Decides where sessions are kept. `state_dir` is the flag's value, and `command` is the whole
// command line.
absl::Status PlaceSessions(const std::string& state_dir, const Address& listen,
                           const std::string& command, SessionOptions& sessions) {
  if (state_dir.empty()) {
    KVRELAY_ASSIGN_OR_RETURN(sessions.default_dir,
                             FindDefaultStateDir(listen.host, listen.port, command));
  } else if (state_dir != "off") {
    sessions.state_dir = state_dir;
  }
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  WorkerOptions options;
  options.listen.port = 7100;
  options.engine.max_drafts = kDefaultDraftTokens;
  DecodeOptions decode{.sessions = {.memory_bytes = options.resources.memory_bytes / 4}};
  std::vector<Flag> flags = WorkerFlags(options);
  std::ranges::move(DecodeFlags(options, decode), std::back_inserter(flags));
  if (const std::optional<int> exit_code =
          ParseFlags(argc, argv, "kvrelay's decode worker: generates text for clients.", flags)) {
    return *exit_code;
  }

  if (!options.api_keys_file.empty() && options.worker_key_file.empty() &&
      !(decode.remote.workers.empty() && decode.peers.empty())) {
    std::cerr << "--api-keys-file with --prefill or --peers needs --worker-key-file, or anyone "
                 "could pose as a worker\n";
    return 2;
  }

  // A worker without prefill workers has nowhere else to compute its prompts.
  options.engine.budget.token_gap =
      decode.token_gap.value_or(TokenGap{.is_relative = !decode.remote.workers.empty()});

  const std::string command = absl::StrJoin(argv + 1, argv + argc, "\n");
  if (const absl::Status placed =
          PlaceSessions(decode.state_dir, options.listen, command, decode.sessions);
      !placed.ok()) {
    std::cerr << placed.message() << "\n";
    return 1;
  }

  // A limit on the size of files then fails one call, as a full disk does, and not the worker.
  std::signal(SIGXFSZ, SIG_IGN);

  const auto stand_in = [&](const CallGate& gate) -> absl::StatusOr<std::unique_ptr<StandIn>> {
    return decode.peers.empty() ? nullptr : CreateLoadingPeer(decode.sessions, gate);
  };
  const auto load_role = [&](const ModelFiles& files) -> absl::StatusOr<RoleFactory> {
    KVRELAY_ASSIGN_OR_RETURN(auto encoder, PromptEncoder::Load(files));
    KVRELAY_ASSIGN_OR_RETURN(const GenerationDefaults defaults, ReadGenerationDefaults(files));
    return DecodeRoleFactory(std::move(encoder), decode.remote, decode.sessions, decode.peers,
                             defaults);
  };
  return RunWorker({.name = "kvrelay-decode",
                    .create_backend = CreateBackend,
                    .load_role = load_role,
                    .serves_clients = true,
                    .serves_workers = !decode.peers.empty(),
                    .stand_in = stand_in,
                    .error_shape = ErrorShapeOf,
                    .page = http::page::Document()},
                   options);
}

}  // namespace
}  // namespace kvrelay

int main(int argc, char** argv) { return kvrelay::Main(argc, argv); }
