#pragma once

#include <absl/status/statusor.h>

#include <string>

namespace kvrelay::command {

// Runs `command` in /bin/sh with `input` on its standard input, and returns its standard output.
// Fails unless it exits with 0 and prints at most 1 MiB. It shares our standard error.
absl::StatusOr<std::string> RunShell(const std::string& command, const std::string& input);

}  // namespace kvrelay::command
