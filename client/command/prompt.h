// The prompt that the flags describe.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "client/command/options.h"

namespace kvrelay::command {

bool HasPrompt(const Options& options);

// A chat with the template's options and the system message, if any.
v1::Chat NewChat(const Options& options);
void AddMessage(v1::Chat& chat, const char* role, const std::string& content);

// `options.request` with its prompt, which stays unset if the flags give none. Reads the files.
absl::StatusOr<v1::GenerateRequest> RequestWithPrompt(const Options& options);

// Makes `chat` fit to follow the messages that a session has: drops its system message if the
// session begins with the same one, and fails if it would be another.
absl::Status DropRepeatedSystemMessage(const Client& client, const std::string& session_id,
                                       v1::Chat& chat);

}  // namespace kvrelay::command
