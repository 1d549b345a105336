#include "client/command/up_flags.h"

#include "client/command/flag_values.h"

namespace kvrelay::command {

void AddUpFlags(const FlagGroup& command, UpOptions& up) {
  command.Value("model,--model", "MODEL", "A hub id, a folder or a weights file", Store(up.model))
      .FromEnvironment()
      .Required();
  command.Switch("--stop-on-eof", "Stop when standard input ends, as when the caller has died",
                 up.stops_on_eof);
  const auto pass = [&](WorkerFlags& to, const std::string& name, const char* type,
                        const char* help) {
    const FlagGroup flags = command.Under(&to == &up.shared ? "Both workers" : "The decode worker");
    flags.Value(name, type, help, [&to, name](const auto& value) { return Store(to[name])(value); })
        .FromEnvironment();
  };
  pass(up.decode_only, "--listen", "HOST:PORT", "gRPC; port 0 picks a free one (127.0.0.1:7100)");
  pass(up.decode_only, "--http", "HOST:PORT", "HTTP (loopback, at the gRPC port + 1000)");
  pass(up.decode_only, "--admin", "HOST:PORT", "A second listener, for probes and /metrics");
  pass(up.decode_only, "--remote-prefill-min", "N",
       "Uncached tokens from which the prefill worker may help (0: it computes all)");
  pass(up.decode_only, "--token-gap", "auto|off|SECONDS",
       "The time between a stream's tokens that prompts leave room for");
  pass(up.decode_only, "--kv-events", "ENDPOINT", "Publishes changes to the prefix cache");
  pass(up.decode_only, "--kv-events-topic", "TOPIC", "Their topic");
  pass(up.decode_only, "--prefill-timeout", "SECONDS", "The longest wait for the next KV");
  pass(up.decode_only, "--wire-dtype", "TYPE", "The element type of KV on the wire");
  pass(up.decode_only, "--history-upload", "on|off", "Send prefill the session KV that it lacks");
  pass(up.decode_only, "--state-dir", "FOLDER|off",
       "Where sessions are kept (your state folder); off keeps them in memory only");
  pass(up.decode_only, "--max-sessions", "N", "Sessions at one time");
  pass(up.decode_only, "--session-ttl", "SECONDS", "How long a session outlives its last change");
  pass(up.decode_only, "--session-memory", "SIZE", "The KV of edited and imported sessions");
  pass(up.decode_only, "--overlap", "auto|on|off", "Start a decode step before the last has ended");
  pass(up.decode_only, "--draft-tokens", "N", "The most drafts of a sequence in a step (0: none)");
  pass(up.decode_only, "--draft-model", "MODEL", "A small model to draft with");
  pass(up.decode_only, "--served-model-name", "NAME", "The model's name in the OpenAI API");
  pass(up.decode_only, "--api-keys-file", "FILE", "Keys of which a client must have one");
  pass(up.decode_only, "--max-responses", "N", "Stored responses of /v1/responses at one time");
  pass(up.decode_only, "--response-ttl", "SECONDS", "How long a response is stored");
  pass(up.decode_only, "--response-memory", "SIZE", "The texts and tokens of stored responses");
  pass(up.decode_only, "--peers", "HOST:PORT,...", "Other decode workers, to share sessions with");
  pass(up.decode_only, "--resolve-period", "SECONDS", "How often their names are looked up");
  // The worker reads these three from the environment itself.
  const FlagGroup decode = command.Under("The decode worker");
  decode.Switch("--allow-anonymous", "Listen beyond loopback without keys or client certificates",
                [&up] { up.decode_arguments.emplace_back("--allow-anonymous"); });
  decode.Switch("--gateway-metrics", "Export the gauges of the Gateway API Inference Extension",
                [&up] { up.decode_arguments.emplace_back("--gateway-metrics"); });
  decode.Value("--allow-origin", "ORIGIN", "Web pages that may call the HTTP API; repeatable",
               [&up](const std::string& origin) {
                 up.decode_arguments.emplace_back("--allow-origin");
                 return Append(up.decode_arguments)(origin);
               });
  pass(up.shared, "--worker-key-file", "FILE",
       "The key with which decode calls prefill (with --api-keys-file, a random one)");
  pass(up.shared, "--tls-cert", "FILE", "The workers' certificate; turns on TLS");
  pass(up.shared, "--tls-key", "FILE", "Its private key");
  pass(up.shared, "--tls-ca", "FILE", "Signs it (default --tls-client-ca, or the system's)");
  pass(up.shared, "--tls-peer-name", "NAME", "A name in it, unless it has 127.0.0.1");
  pass(up.shared, "--tls-client-ca", "FILE",
       "Demands of every caller a certificate that this has signed");
  pass(up.shared, "--threads", "N", "Compute threads of each worker");
  pass(up.shared, "--device", "DEVICE",
       "Where to compute (a GPU for each worker; with only one, the decode worker alone)");
  pass(up.shared, "--tensor-parallel", "N", "Cuts the model of each worker among this many GPUs");
  pass(up.shared, "--gpu-memory", "SIZE|N%", "The most of a GPU's memory that each worker uses");
  pass(up.shared, "--gpu-layers", "N", "The layers on the GPU; the rest run on the CPU");
  pass(up.shared, "--offload-dir", "FOLDER", "Maps the CPU's weights from files in this folder");
  pass(up.shared, "--share-weights", "on|off", "Keep one copy of the CPU's weights for both");
  pass(up.shared, "--place-threads", "on|off", "Keep compute threads on separate cores");
  pass(up.shared, "--weights", "TYPE", "auto, int8 or int4");
  pass(up.shared, "--cache-memory", "SIZE", "Each worker's host memory for cached prefixes");
  pass(up.shared, "--cache-dir", "FOLDER", "Keeps cached prefixes on disk too");
  pass(up.shared, "--cache-size", "SIZE", "The most that it holds (10GiB)");
  pass(up.shared, "--weight-cache", "FOLDER|off", "Where quantised weights are kept");
  pass(up.shared, "--cpu-target", "NAME", "An instruction set, such as avx2");
  pass(up.shared, "--activations", "TYPE", "auto, bf16 or f32");
  pass(up.shared, "--kv-dtype", "TYPE", "The element type of the KV cache");
  pass(up.shared, "--kv-memory", "SIZE", "The KV cache of each worker, such as 512MiB");
  pass(up.shared, "--kv-layout", "LAYOUT", "paged, contiguous or contiguous-by-layer");
  pass(up.shared, "--kv-idle-time", "SECONDS", "How long unused cached pages keep their memory");
  pass(up.shared, "--page-size", "N", "Tokens in a KV page");
  pass(up.shared, "--max-context", "N", "The most tokens, prompt and output, in a choice");
  pass(up.shared, "--prefill-chunk", "N", "Prompt tokens computed in one step");
  pass(up.shared, "--max-batch", "N", "Sequences in a step");
  pass(up.shared, "--max-requests", "N", "Requests queued or running");
  pass(up.shared, "--stall-timeout", "SECONDS", "Silence after which a transfer is given up");
  pass(up.shared, "--max-queue-time", "SECONDS", "The wait after which a request is refused");
  pass(up.shared, "--transport", "auto|grpc|nccl", "How KV moves between the workers");
  pass(up.shared, "--max-links", "N", "Peers with an NCCL communicator at one time");
  pass(up.shared, "--liveness-timeout", "SECONDS", "The length of a step after which /live fails");
  pass(up.shared, "--http-idle-timeout", "SECONDS", "How long an unused connection stays open");
  pass(up.shared, "--drain-delay", "SECONDS",
       "How long a worker takes calls after its own SIGTERM");
  pass(up.shared, "--drain-timeout", "SECONDS", "From that SIGTERM to its exit, at most");
  pass(up.shared, "--log-level", "LEVEL", "debug, info, warning or error");
  pass(up.shared, "--log-format", "FORMAT", "text or json");
}

}  // namespace kvrelay::command
