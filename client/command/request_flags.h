// The flags that several subcommands share.
#pragma once

#include <initializer_list>

#include "client/command/flags.h"
#include "client/command/options.h"

namespace kvrelay::command {

// A subcommand with --target, --timeout and --json.
Flags AddClientCommand(const Flags& parent, const char* name, const char* help,
                       absl::Status (*action)(const Options&), Options& options);

Parser AppendIds(std::optional<std::vector<Token>>& target);
Flag AddTextArgument(const Flags& command, Options& options);
Flag AddTokenIdsFlag(const Flags& command, Options& options);
// `alternatives` are the subcommand's other ways to give a prompt. At most one way may be used.
void AddPromptFlags(const Flags& command, std::initializer_list<Flag> alternatives,
                    Options& options);
void AddTemplateFlags(const Flags& command, Options& options);
void AddEmbeddingsFlag(const Flags& command, Options& options);

Flag AddResendFlag(const Flags& command, Options& options);
Flag AddWindowFlag(const Flags& command, Options& options);
// Sampling, stopping, output, the window and inline functions.
void AddGenerationFlags(const Flags& command, Options& options);

// The form of a state-dict file.
void AddFormatFlags(const Flags& command, PrefillFormat& format);

}  // namespace kvrelay::command
