#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <utility>
#include <vector>

#include "decode_service/http/event_ids.h"
#include "decode_service/http/protocol.h"
#include "decode_service/serving/inference.h"

namespace kvrelay::http {

// How the output of one request is delivered: whole, as a stream, or as the rest of a stream that
// broke. A handler makes one, reads its own fields, calls one of the Prepare methods, and then
// passes the plan to StartCall().
class CallPlan {
 public:
  // Reads `stream`, `resumable` and `resume`, and leaves their faults in `body`.
  CallPlan(ApiRequest request, Fields& body);

  // Both give the generations their id and seed, and the tokens that are resumed.
  absl::StatusOr<CompletionBatch> PrepareBatch(const Inference& inference, BatchRequest batch);
  // For Inference::Generate(), with or without a session.
  absl::Status Prepare(GenerateRequest& generate);

  // The field that an error names if the grammar compiler, which runs later, refuses the request.
  void set_grammar_field(std::string name) { grammar_field_ = std::move(name); }
  const std::string& grammar_field() const { return grammar_field_; }

  const ApiRequest& request() const { return request_; }
  bool streams() const { return streams_; }
  Delivery delivery() const { return streams_ ? Delivery::kStreamed : Delivery::kWhole; }
  // Its request id and time are those of the first request if this one resumes.
  const ReplyOrigin& origin() const { return origin_; }

  bool is_resumable() const { return is_resumable_; }
  const ReceivedEvents& received() const { return received_; }
  int num_prompts() const { return num_prompts_; }
  int num_choices() const { return num_choices_; }  // Of each prompt.
  bool has_logprobs() const { return has_logprobs_; }

 private:
  void ReadResume(Fields& body);
  absl::Status Settle(GenerateParams& params);
  // What the client has of each prompt's choices, as GenerateParams::resumed.
  absl::StatusOr<std::vector<std::vector<ResumedChoice>>> ResumedChoices() const;

  ApiRequest request_;
  bool streams_;
  bool is_resumable_;
  ReceivedEvents received_;
  ReplyOrigin origin_;
  std::string grammar_field_;
  int num_prompts_ = 1;
  int num_choices_ = 1;
  bool has_logprobs_ = false;
};

}  // namespace kvrelay::http
