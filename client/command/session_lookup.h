// From what a user calls a session, a name or an id, to its id.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <string>

#include "client/client.h"

namespace kvrelay::command {

// Refuses what could not be looked up again as a name.
absl::Status CheckSessionName(const std::string& word);

// A word of 32 hex digits is tried as an id, and then as a name. kNotFound if there is none.
absl::StatusOr<std::string> FindSession(const Client& client, const std::string& name_or_id);

using SessionUse = std::function<absl::Status(const std::string& id)>;

// What a session that a command creates begins with. An empty one is not created if the user
// probably means a session that is elsewhere.
enum class Contents { kEmpty, kGiven };

// Runs `use` on the session, or `create` if the name is unknown. If `create` returns
// kAlreadyExists, another command has won the name, and its session is used. An unknown id fails.
absl::Status UseOrCreate(const Client& client, const std::string& name_or_id, const SessionUse& use,
                         const std::function<absl::Status()>& create,
                         Contents contents = Contents::kEmpty);

// Runs `use` on the session, which is created first if the name is unknown. One that was created
// here is deleted again if `use` fails and leaves it empty.
absl::Status WithSession(const Client& client, const std::string& name_or_id,
                         const SessionUse& use);

absl::Status DeleteSession(const Client& client, const std::string& id);

}  // namespace kvrelay::command
