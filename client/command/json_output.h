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

// One object with one string in it.
std::string JsonLine(const char* key, const std::string& value);

// "bf16" for D_TYPE_BF16.
std::string ShortEnumName(const std::string& name);

}  // namespace kvrelay::command
