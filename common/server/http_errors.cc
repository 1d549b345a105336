#include "common/server/http_errors.h"

#include <absl/strings/str_replace.h>

#include <utility>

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
    case absl::StatusCode::kAlreadyExists:
    case absl::StatusCode::kAborted:
      return 409;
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

HttpFailure FailureOf(const absl::Status& status, std::string_view param) {
  HttpFailure failure{HttpStatusOf(status.code()), ErrorText(MessageOf(status)), Cat(param)};
  if (absl::IsNotFound(status) && param == "model") failure.code = "model_not_found";
  if (absl::IsUnauthenticated(status)) {
    failure.code = "invalid_api_key";
    failure.headers["WWW-Authenticate"] = "Bearer";
  }
  if (const auto hint = RetryHintOf(status)) failure.headers["Retry-After"] = Cat(hint->count());
  return failure;
}

HttpFailure WrongMethod(const std::string& allowed) {
  return {.status = 405,
          .message = Cat("this path takes ", allowed),
          .headers = {{"Allow", absl::StrReplaceAll(allowed, {{"GET", "GET, HEAD"}})}}};
}

std::string OpenAiError(const HttpFailure& failure) {
  const char* type = failure.status >= 500   ? "server_error"
                     : failure.status == 429 ? "rate_limit_error"
                                             : "invalid_request_error";
  return Cat(R"({"error":{"code":)", StringOrNull(failure.code), R"(,"message":)",
             JsonString(failure.message), R"(,"param":)", StringOrNull(failure.param),
             R"(,"type":)", JsonString(type), "}}");
}

HttpResponse HttpError(HttpFailure failure, ErrorShape shape) {
  failure.message = ErrorText(failure.message);
  return {failure.status, (shape ? shape : OpenAiError)(failure), kJsonType, failure.headers};
}

HttpResponse HttpError(HttpFailure failure, ErrorShapeFinder finder, const HttpRequest& request) {
  return HttpError(std::move(failure), finder ? finder(request) : nullptr);
}

}  // namespace kvrelay
