#pragma once

#include "client/command/up.h"
#include "common/flags/command_line.h"

namespace kvrelay::command {

// Declares the flags of `kvrelay up`. Most are passed on as text, and the workers check them.
void AddUpFlags(const FlagGroup& command, UpOptions& up);

}  // namespace kvrelay::command
