// The subcommands of `kvrelay` that call a worker. Results go to standard output.
#pragma once

#include <absl/status/status.h>

#include "client/command/options.h"

namespace kvrelay::command {

absl::Status Generate(const Options& options);
absl::Status Chat(const Options& options);
absl::Status Tokenize(const Options& options);
absl::Status Detokenize(const Options& options);
absl::Status Embed(const Options& options);
absl::Status Prefill(const Options& options);
absl::Status Info(const Options& options);

// The subcommands of `kvrelay session`.
absl::Status ListSessions(const Options& options);
absl::Status ShowSession(const Options& options);
absl::Status CreateSession(const Options& options);
absl::Status AppendToSession(const Options& options);
absl::Status ForkSession(const Options& options);
absl::Status EditSession(const Options& options);
absl::Status DeleteSessions(const Options& options);
absl::Status ExportSessions(const Options& options);
absl::Status ImportSessions(const Options& options);

}  // namespace kvrelay::command
