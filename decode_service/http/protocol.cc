#include "decode_service/http/protocol.h"

#include <utility>

#include "common/engine/validate.h"
#include "common/server/http_errors.h"

namespace kvrelay::http {

void ApiRequest::ReplyJson(std::string json) const {
  exchange->Reply({200, std::move(json), kJsonType});
}

void ApiRequest::Fail(HttpFailure failure) const {
  exchange->Reply(HttpError(std::move(failure), error_shape));
}

HttpFailure ApiFailureOf(const absl::Status& status, std::string_view param) {
  HttpFailure failure = FailureOf(status, param);
  if (IsPromptTooLong(status)) {
    failure.status = 400;
    failure.code = "context_length_exceeded";
  }
  return failure;
}

}  // namespace kvrelay::http
