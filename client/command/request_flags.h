// The flags that several subcommands share.
#pragma once

#include <initializer_list>

#include "client/command/options.h"
#include "common/flags/command_line.h"

namespace kvrelay::command {

// A subcommand with --target, --timeout and --json.
FlagGroup AddClientCommand(const FlagGroup& parent, const char* name, const char* help,
                           absl::Status (*action)(const Options&), Options& options);

FlagSetter AppendIds(std::optional<std::vector<Token>>& target);
DeclaredFlag AddTextArgument(const FlagGroup& command, Options& options);
DeclaredFlag AddTokenIdsFlag(const FlagGroup& command, Options& options);
// `alternatives` are the subcommand's other ways to give a prompt. At most one way may be used.
void AddPromptFlags(const FlagGroup& command, std::initializer_list<DeclaredFlag> alternatives,
                    Options& options);
void AddTemplateFlags(const FlagGroup& command, Options& options);
void AddEmbeddingsFlag(const FlagGroup& command, Options& options);

DeclaredFlag AddResendFlag(const FlagGroup& command, Options& options);
DeclaredFlag AddWindowFlag(const FlagGroup& command, Options& options);
// Sampling, stopping, structure, output, the window and inline functions.
void AddGenerationFlags(const FlagGroup& command, Options& options);

// The form of a state-dict file.
void AddFormatFlags(const FlagGroup& command, PrefillFormat& format);

}  // namespace kvrelay::command
