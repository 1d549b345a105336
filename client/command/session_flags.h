#pragma once

#include "client/command/flags.h"
#include "client/command/options.h"

namespace kvrelay::command {

// Declares `kvrelay session` and its subcommands.
void AddSessionCommands(const Flags& program, Options& options);

}  // namespace kvrelay::command
