#pragma once

#include <optional>
#include <string>

#include "decode_service/http/fields.h"
#include "decode_service/serving/generate_request.h"

namespace kvrelay::http::responses {

// The body of POST /v1/responses.
struct ResponseRequest {
  std::string instructions;
  OrderedJson items;
  std::optional<std::string> previous_id;
  bool stores = true;
  bool truncates = false;
  ChatOptions options;
  GenerateParams params;
  OrderedJson echo;  // The settings that the response repeats, apart from `store`.
};

// Leaves any fault in `body`. The items themselves are not checked yet.
ResponseRequest ReadRequest(Fields& body);

}  // namespace kvrelay::http::responses
