#include "client/command/up_flags.h"

#include "client/command/flag_values.h"

namespace kvrelay::command {
namespace {

// Returns a function that declares a flag whose value goes to `to` as it is.
auto PassingTo(WorkerFlags& to, const FlagGroup& flags) {
  return [&to, flags](const std::string& name, const char* type, const char* help) {
    flags.Value(name, type, help, [&to, name](const auto& value) { return Store(to[name])(value); })
        .FromEnvironment();
  };
}

void AddDecodeFlags(const FlagGroup& decode, UpOptions& up) {
  const auto pass = PassingTo(up.decode_only, decode);
  pass("--listen", "HOST:PORT", "gRPC; port 0 picks a free one (127.0.0.1:7100)");
  pass("--http", "HOST:PORT", "HTTP (loopback, at the gRPC port + 1000)");
  pass("--admin", "HOST:PORT", "A second listener, for probes and /metrics");
  pass("--remote-prefill-min", "N",
       "Uncached tokens from which the prefill worker may help (0: it computes all)");
  pass("--token-gap", "auto|off|SECONDS",
       "The time between a stream's tokens that prompts leave room for");
  pass("--kv-events", "ENDPOINT", "Publishes changes to the prefix cache");
  pass("--kv-events-topic", "TOPIC", "Their topic");
  pass("--prefill-timeout", "SECONDS", "The longest wait for the next KV");
  pass("--wire-dtype", "auto|f16|bf16|int8|fp8", "The element type of KV on the wire");
  pass("--history-upload", "on|off", "Send prefill the session KV that it lacks");
  pass("--state-dir", "FOLDER|off",
       "Where sessions are kept (your state folder); off keeps them in memory only");
  pass("--max-sessions", "N", "Sessions at one time");
  pass("--session-ttl", "SECONDS", "How long a session outlives its last change");
  pass("--session-memory", "SIZE", "The KV of edited and imported sessions");
  pass("--overlap", "auto|on|off", "Start a decode step before the last has ended");
  pass("--draft-tokens", "N", "The most drafts of a sequence in a step (0: none)");
  pass("--draft-model", "MODEL", "A small model to draft with");
  pass("--served-model-name", "NAME", "The model's name in the HTTP APIs");
  pass("--api-keys-file", "FILE", "Keys of which a client must have one");
  pass("--max-responses", "N", "Stored responses of /v1/responses at one time");
  pass("--response-ttl", "SECONDS", "How long a response is stored");
  pass("--response-memory", "SIZE", "The texts and tokens of stored responses");
  pass("--peers", "HOST:PORT,...", "Other decode workers, to share sessions with");
  pass("--resolve-period", "SECONDS", "How often their names are looked up");
  // The worker reads these three from the environment itself.
  decode.Switch("--allow-anonymous", "Listen beyond loopback without keys or client certificates",
                [&up] { up.decode_arguments.emplace_back("--allow-anonymous"); });
  decode.Switch("--gateway-metrics", "Export the gauges of the Gateway API Inference Extension",
                [&up] { up.decode_arguments.emplace_back("--gateway-metrics"); });
  decode.Value("--allow-origin", "ORIGIN", "Web pages that may call the HTTP API; repeatable",
               [&up](const std::string& origin) {
                 up.decode_arguments.emplace_back("--allow-origin");
                 return Append(up.decode_arguments)(origin);
               });
}

void AddSharedFlags(const FlagGroup& both, UpOptions& up) {
  const auto pass = PassingTo(up.shared, both);
  pass("--worker-key-file", "FILE",
       "The key with which decode calls prefill (with --api-keys-file, a random one)");
  pass("--tls-cert", "FILE", "The workers' certificate; turns on TLS");
  pass("--tls-key", "FILE", "Its private key");
  pass("--tls-ca", "FILE", "Signs it (default --tls-client-ca, or the system's)");
  pass("--tls-peer-name", "NAME", "A name in it, unless it has 127.0.0.1");
  pass("--tls-client-ca", "FILE", "Demands of every caller a certificate that this has signed");
  pass("--threads", "N", "Compute threads of each worker");
  pass("--device", "auto|cpu|cuda[:N]",
       "Where to compute (a GPU for each worker; with only one, the decode worker alone)");
  pass("--tensor-parallel", "N", "Cuts the model of each worker among this many GPUs");
  pass("--gpu-memory", "SIZE|N%", "The most of a GPU's memory that each worker uses");
  pass("--gpu-layers", "N", "The layers on the GPU; the rest run on the CPU");
  pass("--offload-dir", "FOLDER", "Maps the CPU's weights from files in this folder");
  pass("--share-weights", "on|off", "Keep one copy of the CPU's weights for both");
  pass("--place-threads", "on|off", "Keep compute threads on separate cores");
  pass("--weights", "auto|int8|int4", "How weights are held; auto is as stored");
  pass("--cache-memory", "SIZE", "Each worker's host memory for cached prefixes");
  pass("--cache-dir", "FOLDER", "Keeps cached prefixes on disk too");
  pass("--cache-size", "SIZE", "The most that it holds (10GiB)");
  pass("--weight-cache", "FOLDER|off", "Where quantised weights are kept");
  pass("--cpu-target", "NAME", "An instruction set, such as avx2");
  pass("--activations", "auto|bf16|f32", "The type of a product's input");
  pass("--kv-dtype", "auto|f16|bf16|f32|int8|fp8", "The element type of the KV cache");
  pass("--kv-memory", "SIZE", "The KV cache of each worker, such as 512MiB");
  pass("--kv-layout", "paged|contiguous|contiguous-by-layer", "How the KV cache is laid out");
  pass("--kv-idle-time", "SECONDS", "How long unused cached pages keep their memory");
  pass("--page-size", "N", "Tokens in a KV page");
  pass("--max-context", "N", "The most tokens, prompt and output, in a choice");
  pass("--prefill-chunk", "N", "Prompt tokens computed in one step");
  pass("--max-batch", "N", "Sequences in a step");
  pass("--max-requests", "N", "Requests queued or running");
  pass("--stall-timeout", "SECONDS", "Silence after which a transfer is given up");
  pass("--max-queue-time", "SECONDS", "The wait after which a request is refused");
  pass("--transport", "auto|grpc|nccl", "How KV moves between the workers");
  pass("--max-links", "N", "Peers with an NCCL communicator at one time");
  pass("--liveness-timeout", "SECONDS", "The length of a step after which /live fails");
  pass("--http-idle-timeout", "SECONDS", "How long an unused connection stays open");
  pass("--drain-delay", "SECONDS", "How long a worker takes calls after its own SIGTERM");
  pass("--drain-timeout", "SECONDS", "From that SIGTERM to its exit, at most");
  pass("--log-level", "info|debug|warning|error", "The least that is logged");
  pass("--log-format", "text|json", "The form of the log");
}

}  // namespace

void AddUpFlags(const FlagGroup& command, UpOptions& up) {
  command.Value("model,--model", "MODEL", "A hub id, a folder or a weights file", Store(up.model))
      .FromEnvironment()
      .Required();
  command.Switch("--stop-on-eof", "Stop when standard input ends, as when the caller has died",
                 up.stops_on_eof);
  AddDecodeFlags(command.Under("The decode worker"), up);
  AddSharedFlags(command.Under("Both workers"), up);
}

}  // namespace kvrelay::command
