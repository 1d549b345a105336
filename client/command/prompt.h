// The prompt that the flags describe.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "client/command/options.h"

namespace kvrelay::command {

bool HasPrompt(const Options& options);

// Returns a chat with the template's options and the system message, if any.
v1::Chat NewChat(const Options& options);
void AddMessage(v1::Chat& chat, const char* role, const std::string& content);

// Returns `options.request` with the prompt that the flags give, if any. Reads the prompt's files.
absl::StatusOr<v1::GenerateRequest> RequestWithPrompt(const Options& options);

// Prepares `chat` to follow a session's messages. Its system message is dropped if the session
// begins with the same one, and is an error if the session begins otherwise.
absl::Status DropRepeatedSystemMessage(const Client& client, const std::string& session_id,
                                       v1::Chat& chat);

}  // namespace kvrelay::command
