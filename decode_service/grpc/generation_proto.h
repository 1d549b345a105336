// Conversions between the messages of inference.proto and the types of the serving layer.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string>
#include <vector>

#include "decode_service/serving/generate_request.h"
#include "kvrelay/v1/inference.pb.h"
#include "kvrelay/v1/session.pb.h"

namespace kvrelay {

absl::StatusOr<GenerateRequest> FromProto(const v1::GenerateRequest& proto);
absl::StatusOr<GenerateRequest> FromProto(const v1::AppendToSessionRequest& proto);
std::vector<Token> FromProto(const v1::TokenIds& proto);
Window FromProto(const v1::Window& proto);

v1::Usage ToProto(const Usage& usage);

// Both set every field of the response but its choices.
void SetAllButChoices(const GenerationUpdate& update, v1::GenerateResponse& response);
void SetAllButChoices(const GenerationUpdate& update, v1::GenerateStreamResponse& response);

// Gathers steps for a response that may be large. It keeps logprobs in their wire format, as they
// take six times the memory as messages.
class EncodedChoices {
 public:
  void Add(const ChoiceStep& step);

  // Writes the `choices` of a response, ordered by index. They go into its unknown fields, so they
  // are sent like any field but cannot be read from `response` itself.
  template <typename Response>
  void MoveTo(Response& response) {
    MoveTo(response, Response::kChoicesFieldNumber);
  }

 private:
  struct Choice {
    v1::Choice head;       // All but the logprobs.
    std::string logprobs;  // A serialised v1::Choice that has only those.
  };

  void MoveTo(google::protobuf::Message& response, int field_number);

  std::map<int, Choice> choices_;
};

}  // namespace kvrelay
