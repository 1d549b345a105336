#include "common/transfer/open_message.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/engine/validate.h"
#include "common/transfer/protocol.h"

namespace kvrelay {
namespace {

absl::Status CheckOpen(const v1::PrefillOpen& open) {
  if (open.protocol_version() < kProtocolVersion) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "a hand-off must start with `open` and a protocol_version of at least ",
                 kProtocolVersion, ", not ", open.protocol_version());
  }
  KVRELAY_RETURN_IF_ERROR(ValidateRequestId(open.request_id()));
  if (open.first_position() < 0 || open.first_position() > open.tokens_size()) {
    return InvalidArgument("first_position must be from 0 to ", open.tokens_size(), ", not ",
                           open.first_position());
  }
  if (const int first = open.window().first_position(); first < 0 || first > open.tokens_size()) {
    return InvalidArgument("window.first_position must be from 0 to ", open.tokens_size(), ", not ",
                           first);
  }
  return absl::OkStatus();
}

absl::Status ReadStage(const v1::PrefillOpen& open, int num_layers, ExportRequest& request) {
  const int first = open.stage().first_layer(), end = open.stage().end_layer();
  if (first < 0 || first >= end || end > num_layers) {
    return InvalidArgument("the stage's layers [", first, ", ", end, ") are not among the model's ",
                           num_layers);
  }
  if (open.has_departure()) return InvalidArgument("a stage cannot have a departure");
  if (first > 0 && request.num_offered_tokens < open.first_position()) {
    return InvalidArgument("a stage that starts after layer 0 must be offered the history");
  }
  request.layers = {first, end == num_layers ? LayerRange::kPastLast : end};
  request.max_step_tokens = open.stage().step_tokens();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ExportRequest> ReadOpen(const v1::PrefillOpen& open, int num_layers) {
  KVRELAY_RETURN_IF_ERROR(CheckOpen(open));
  const int num_tokens = open.tokens_size(), first = open.first_position();
  ExportRequest request{{open.tokens().begin(), open.tokens().end()}};
  request.tenant = open.tenant();
  request.request_id = open.request_id();
  request.urgency = {.priority = open.priority(), .granted_priority = open.granted_priority()};
  if (open.history_dtype() != v1::D_TYPE_UNSPECIFIED) request.num_offered_tokens = first;
  if (open.has_window()) request.first_kept_slot = std::max(first, open.window().first_position());
  if (open.has_stage()) KVRELAY_RETURN_IF_ERROR(ReadStage(open, num_layers, request));
  if (!open.has_departure()) return request;

  const v1::PrefillDeparture& departure = open.departure();
  const int num_derived = request.provenance.num_derived = departure.derived_tokens();
  if (num_derived < first - request.num_offered_tokens || num_derived > num_tokens) {
    return InvalidArgument("departure.derived_tokens is ", num_derived, " of ", num_tokens,
                           "; the KV from there to first_position must be offered");
  }
  const std::vector<Positions::Run> runs = FromProto(departure.positions());
  KVRELAY_ASSIGN_OR_RETURN(request.provenance.positions, Positions::FromRuns(runs, kMaxPosition));
  request.provenance.positions.Truncate(num_tokens);
  int num_placed = 0;
  for (const Positions::Run& run : runs) num_placed += run.count;
  if (num_placed != num_tokens) {
    return InvalidArgument("departure.positions covers ", num_placed, " of ", num_tokens,
                           " tokens");
  }
  Embeddings embeddings{.values = {departure.embeddings().begin(), departure.embeddings().end()}};
  for (int i = first; i < num_tokens; ++i) {
    if (open.tokens(i) == kNoToken) embeddings.indices.push_back(i);
  }
  request.embeddings = std::make_shared<Embeddings>(std::move(embeddings));
  return request;
}

}  // namespace kvrelay
