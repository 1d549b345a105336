#pragma once

#include "client/command/options.h"
#include "common/flags/command_line.h"

namespace kvrelay::command {

// Declares `kvrelay session` and its subcommands.
void AddSessionCommands(const FlagGroup& program, Options& options);

}  // namespace kvrelay::command
