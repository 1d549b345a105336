#include "common/server/http_errors.h"

#include "common/base/json_string.h"
#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/net/error_text.h"

namespace kvrelay {
namespace {

int HttpStatusOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kUnimplemented:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kResourceExhausted:
      return 429;
    case absl::StatusCode::kCancelled:
      return 499;
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

std::string StringOrNull(std::string_view text) { return text.empty() ? "null" : JsonString(text); }

}  // namespace

HttpResponse HttpError(int status, std::string_view message, std::string_view param,
                       std::string_view code) {
  const char* type = status >= 500   ? "server_error"
                     : status == 429 ? "rate_limit_error"
                                     : "invalid_request_error";
  HttpResponse response{status,
                        Cat(R"({"error":{"code":)", StringOrNull(code), R"(,"message":)",
                            JsonString(ErrorText(message)), R"(,"param":)", StringOrNull(param),
                            R"(,"type":)", JsonString(type), "}}"),
                        kJsonType};
  if (status == 401) response.headers["WWW-Authenticate"] = "Bearer";
  return response;
}

HttpResponse HttpError(const absl::Status& status, std::string_view param) {
  const char* const code = absl::IsUnauthenticated(status)                ? "invalid_api_key"
                           : absl::IsNotFound(status) && param == "model" ? "model_not_found"
                                                                          : "";
  HttpResponse response = HttpError(HttpStatusOf(status.code()), MessageOf(status), param, code);
  if (const auto hint = RetryHintOf(status)) response.headers["Retry-After"] = Cat(hint->count());
  return response;
}

HttpResponse WrongMethod(const std::string& allowed) {
  HttpResponse response = HttpError(405, Cat("this path takes ", allowed));
  response.headers["Allow"] = allowed == "GET" ? "GET, HEAD" : allowed;
  return response;
}

}  // namespace kvrelay
