// Messages as the one-line JSON of --json. Unlike Protocol Buffers' own mapping, 64-bit integers
// are numbers and an enum is its short name in lower case, such as "stop". Every field is present.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace google::protobuf {
class Message;
}

namespace kvrelay::command {

std::string JsonLine(const google::protobuf::Message& message);

// One object with a member for each message.
std::string JsonLine(
    const std::vector<std::pair<const char*, const google::protobuf::Message*>>& members);

// An object with the fields of `session`, and with `more` under `key`, less its own "session".
std::string SessionJsonLine(const google::protobuf::Message& session, const char* key,
                            const google::protobuf::Message& more);

// One object with one member.
std::string JsonLine(const char* key, const std::string& value);
std::string JsonLine(const char* key, const std::vector<std::string>& values);

// Returns "bf16" for "D_TYPE_BF16".
std::string ShortEnumName(const std::string& name);

}  // namespace kvrelay::command
