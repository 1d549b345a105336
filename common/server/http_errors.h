// Failures over HTTP, all in the shape that OpenAI's clients read.
#pragma once

#include <string_view>

#include "common/server/http_server.h"

namespace kvrelay {

inline constexpr char kJsonType[] = "application/json";

// `param` names the field at fault, and `code` the kind of fault. Either may be empty.
HttpResponse HttpError(int status, std::string_view message, std::string_view param = "",
                       std::string_view code = "");
HttpResponse HttpError(const absl::Status& status, std::string_view param = "");
HttpResponse WrongMethod(const std::string& allowed);

}  // namespace kvrelay
