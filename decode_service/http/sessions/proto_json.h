// Messages as JSON, in protobuf's own mapping and with the fields' names as the .proto files have
// them. A field that is added to a message therefore needs no code here.
#pragma once

#include <absl/status/statusor.h>
#include <google/protobuf/message.h>

#include <string>

#include "decode_service/http/protocol.h"

namespace kvrelay::http::sessions {

// Fills `message` from the members of `body` that have not been taken, the query's parameters, and
// the session id in the path. Refuses a field that the message lacks.
absl::Status ReadMessage(const ApiRequest& request, Fields& body,
                         google::protobuf::Message& message);

// One line, which has the fields whose values are zero or empty too.
absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message);

absl::Status ReplyMessage(const ApiRequest& request, const google::protobuf::Message& message);

}  // namespace kvrelay::http::sessions
