// Finds or creates the session that a user has given by name or by id.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <string>

#include "client/client.h"

namespace kvrelay::command {

// Refuses a name or id that is empty or not valid UTF-8.
absl::Status CheckSessionName(const std::string& word);

// Returns the session's id, or kNotFound. A word of 32 hex digits is tried as an id, and then as a
// name.
absl::StatusOr<std::string> FindSession(const Client& client, const std::string& name_or_id);

using SessionUse = std::function<absl::Status(const std::string& id)>;

// Whether a new session would start empty or with imported contents. An empty one is not created if
// the user probably means a session that a stopped worker has.
enum class Contents { kEmpty, kGiven };

// Runs `use` on the session, or `create` if the name is unknown. If `create` returns
// kAlreadyExists, another command has just created the name, and that session is used. An unknown
// id is an error.
absl::Status UseOrCreate(const Client& client, const std::string& name_or_id, const SessionUse& use,
                         const std::function<absl::Status()>& create,
                         Contents contents = Contents::kEmpty);

// Runs `use` on the session, which is created first if the name is unknown. One that was created
// here is deleted again if `use` fails and leaves it empty.
absl::Status WithSession(const Client& client, const std::string& name_or_id,
                         const SessionUse& use);

absl::Status DeleteSession(const Client& client, const std::string& id);

}  // namespace kvrelay::command
