#include "decode_service/http/call_plan.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/engine/validate.h"
#include "decode_service/http/fields.h"

namespace kvrelay::http {

CallPlan::CallPlan(ApiRequest request, Fields& body)
    : request_(std::move(request)),
      streams_(body.Bool("stream").value_or(false)),
      is_resumable_(body.Bool("resumable").value_or(false)) {
  if (is_resumable_ && !streams_) body.Fail("resumable", "needs \"stream\": true");
  ReadResume(body);
  if (!received_.ids.empty()) {
    origin_ = received_.origin;
    return;
  }
  // The seed has 53 bits, so that it survives JSON readers that hold numbers as doubles.
  origin_ = {request_.exchange->request().Header("x-request-id"), std::time(nullptr), RandomSeed()};
  if (origin_.request_id.empty()) origin_.request_id = RandomId();
}

void CallPlan::ReadResume(Fields& body) {
  const OrderedJson* ids = body.TakeUnlessOff("resume");
  if (!ids) return;
  if (!is_resumable_) return body.Fail("resume", "needs \"resumable\": true, as the stream had");
  const auto is_text = [](const OrderedJson& id) { return id.is_string(); };
  if (!ids->is_array() || !std::all_of(ids->begin(), ids->end(), is_text)) {
    return body.Fail("resume", "must be a list of the ids of events, as strings");
  }
  absl::StatusOr<ReceivedEvents> received = ParseEventIds(ids->get<std::vector<std::string>>());
  if (!received.ok()) return body.Update(received.status());
  received_ = *std::move(received);
}

absl::Status CallPlan::Settle(GenerateParams& params) {
  if (params.seed && !received_.ids.empty() && *params.seed != origin_.seed) {
    return InvalidArgument("resume is of a stream with another seed; send the same request again");
  }
  origin_.seed = params.seed.value_or(origin_.seed);
  params.seed = origin_.seed;
  if (received_.ids.empty() && !params.request_id.empty()) origin_.request_id = params.request_id;
  // This is checked early, because even a refusal has the id in a header.
  KVRELAY_RETURN_IF_ERROR(ValidateRequestId(origin_.request_id));
  params.reports_resumed = true;
  params.request_id = origin_.request_id;
  params.arrival = request_.arrival;
  num_choices_ = params.num_choices;
  has_logprobs_ = params.num_logprobs.has_value();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::vector<ResumedChoice>>> CallPlan::ResumedChoices() const {
  std::vector<std::vector<ResumedChoice>> resumed(num_prompts_);
  for (const StreamMark& mark : received_.marks) {
    if (mark.choice >= num_prompts_ * num_choices_) {
      return InvalidArgument("resume has choice ", mark.choice,
                             ", which this request lacks; send the same request again");
    }
    if (mark.token == kNoToken) continue;
    std::vector<ResumedChoice>& choices = resumed[mark.choice / num_choices_];
    choices.resize(num_choices_);
    ResumedChoice& choice = choices[mark.choice % num_choices_];
    choice.tokens.push_back(mark.token);
    choice.has_finished = mark.finishes;
  }
  return resumed;
}

absl::StatusOr<CompletionBatch> CallPlan::PrepareBatch(const Inference& inference,
                                                       BatchRequest batch) {
  const bool has_seed = batch.params.seed.has_value();
  KVRELAY_RETURN_IF_ERROR(Settle(batch.params));
  KVRELAY_ASSIGN_OR_RETURN(CompletionBatch prepared,
                           inference.PrepareBatch(request_.caller, batch, delivery()));
  num_prompts_ = std::ssize(prepared.generations);
  KVRELAY_ASSIGN_OR_RETURN(std::vector<std::vector<ResumedChoice>> resumed, ResumedChoices());
  for (int prompt = 0; prompt < num_prompts_; ++prompt) {
    Generation& generation = prepared.generations[prompt];
    if (!generation.request.generate()) {
      if (!is_resumable_) continue;
      return InvalidArgument("resumable needs a max_tokens above 0; repeat such a request instead");
    }
    // Unless the caller has chosen a seed, equal prompts should get different answers.
    if (!has_seed) generation.seed += prompt;
    generation.task().sampling.seed = generation.seed;
    generation.task().resumed = std::move(resumed[prompt]);
  }
  return prepared;
}

absl::Status CallPlan::Prepare(GenerateRequest& generate) {
  KVRELAY_RETURN_IF_ERROR(Settle(generate.params));
  // The call is sized by this number before the serving layer has checked it.
  if (num_choices_ < 1 || num_choices_ > kMaxChoices) {
    return InvalidArgument("n must be from 1 to ", kMaxChoices, ", not ", num_choices_);
  }
  if (received_.ids.empty()) return absl::OkStatus();
  KVRELAY_ASSIGN_OR_RETURN(std::vector<std::vector<ResumedChoice>> resumed, ResumedChoices());
  generate.params.resumed = std::move(resumed.front());
  if (generate.is_turn()) generate.turn.revision = origin_.session_revision;
  return absl::OkStatus();
}

}  // namespace kvrelay::http
