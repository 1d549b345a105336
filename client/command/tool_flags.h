// The flags for tools, reasoning and structured output.
#pragma once

#include "client/command/options.h"
#include "common/flags/command_line.h"

namespace kvrelay::command {

// The tools, the choice among them, and the reasoning effort.
void AddToolFlags(const FlagGroup& command, Options& options);
// Tools' results, and --continue-final-message.
void AddHistoryFlags(const FlagGroup& command, Options& options);
void AddStructuredOutputFlags(const FlagGroup& command, v1::GenerateRequest& request);

}  // namespace kvrelay::command
