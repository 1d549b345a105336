// Failures over HTTP. Unless a protocol has its own shape, they have the one that OpenAI's clients
// read.
#pragma once

#include <string>
#include <string_view>

#include "common/server/http_server.h"

namespace kvrelay {

inline constexpr char kJsonType[] = "application/json";

// `param` names the field at fault.
HttpFailure FailureOf(const absl::Status& status, std::string_view param = "");
// `allowed` lists the path's methods, as in "GET, POST".
HttpFailure WrongMethod(const std::string& allowed);

// The default ErrorShape.
std::string OpenAiError(const HttpFailure& failure);

// A null `shape` or `finder` stands for the default shape.
HttpResponse HttpError(HttpFailure failure, ErrorShape shape);
HttpResponse HttpError(HttpFailure failure, ErrorShapeFinder finder, const HttpRequest& request);

}  // namespace kvrelay
