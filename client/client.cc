#include "client/client.h"

#include <algorithm>

#include "client/connection.h"
#include "client/resumption.h"
#include "kvrelay/v1/inference.grpc.pb.h"

namespace kvrelay {
namespace {

using Stub = v1::InferenceService::Stub;

void MergeInjected(const v1::Injected& injected, bool has_logprobs, v1::Choice& output) {
  const int num_kept = std::min(injected.token_position(), output.token_ids_size());
  output.mutable_token_ids()->Truncate(num_kept);
  output.mutable_token_ids()->MergeFrom(injected.token_ids());
  output.set_text(output.text().substr(0, injected.text_offset()) + injected.text());
  output.clear_finish_reason();
  if (!has_logprobs) return;
  while (output.logprobs_size() > num_kept) output.mutable_logprobs()->RemoveLast();
  while (output.logprobs_size() < output.token_ids_size()) output.add_logprobs();
}

void MergeCallPiece(const v1::ToolCallPiece& piece, v1::Choice& choice) {
  auto& calls = *choice.mutable_tool_calls();
  if (calls.empty() || calls.rbegin()->index() != piece.index()) {
    *calls.Add() = piece;
  } else {
    calls.rbegin()->mutable_call()->mutable_arguments_json()->append(piece.call().arguments_json());
  }
}

grpc::Status Converse(Attempt& attempt, const v1::GenerateRequest& request,
                      const Client::Watcher& watch, v1::GenerateResponse& response) {
  Stub stub(attempt.channel);
  const auto stream = stub.Interact(&attempt.context);
  v1::InteractRequest message;
  *message.mutable_start() = request;
  stream->Write(message);  // If a write fails, the next read says why.

  response.Clear();
  v1::Choice& output = *response.add_choices();
  bool awaits_answer = false;
  size_t injected_end = 0;
  const auto take = [&](const v1::InteractResponse& event) -> absl::Status {
    attempt.is_final = true;
    if (event.has_injected()) {
      awaits_answer = false;
      MergeInjected(event.injected(), request.has_logprobs(), output);
      injected_end = output.text().size();
      return absl::OkStatus();
    }
    MergePiece(event.piece(), response);
    if (awaits_answer) return absl::OkStatus();
    KVRELAY_ASSIGN_OR_RETURN(std::optional<v1::Injection> injection, watch(output, injected_end));
    if (injection) {
      *message.mutable_inject() = *std::move(injection);
      stream->Write(message);
      awaits_answer = true;
    } else if (output.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
      stream->WritesDone();
    }
    return absl::OkStatus();
  };
  return attempt.ReadAll<v1::InteractResponse>(*stream, take);
}

}  // namespace

Client::Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

absl::StatusOr<Client> Client::Connect(std::string_view targets, const ClientOptions& options) {
  KVRELAY_ASSIGN_OR_RETURN(std::shared_ptr<Connection> connection,
                           Connection::Open(targets, options));
  return Client(std::move(connection));
}

std::string Client::target() const { return connection_->target(); }

absl::StatusOr<v1::GenerateResponse> Client::Generate(const v1::GenerateRequest& request,
                                                      const std::stop_token& cancel) const {
  return connection_->Call(&Stub::Generate, request, cancel);
}

absl::Status Client::GenerateStream(const v1::GenerateRequest& request,
                                    const StreamCallback& on_piece,
                                    const std::stop_token& cancel) const {
  Resumption resumption(request);
  const auto call = [&](Attempt& attempt) {
    Stub stub(attempt.channel);
    return attempt.ReadAll<v1::GenerateStreamResponse>(
        *stub.GenerateStream(&attempt.context, resumption.request()), [&](const auto& piece) {
          attempt.has_progressed = true;
          resumption.Add(piece);
          return on_piece(piece) ? absl::OkStatus() : CancelledByCaller();
        });
  };
  return connection_->CallWithRetries(call, Traffic::kCalls, cancel);
}

absl::StatusOr<v1::GenerateResponse> Client::Interact(const v1::GenerateRequest& request,
                                                      const Watcher& watch,
                                                      const std::stop_token& cancel) const {
  v1::GenerateResponse response;
  KVRELAY_RETURN_IF_ERROR(connection_->CallWithRetries(
      [&](Attempt& attempt) { return Converse(attempt, request, watch, response); },
      Traffic::kCalls, cancel));
  return response;
}

absl::StatusOr<v1::EmbedResponse> Client::Embed(const v1::EmbedRequest& request) const {
  return connection_->Call(&Stub::Embed, request);
}

absl::StatusOr<v1::TokenizeResponse> Client::Tokenize(const v1::TokenizeRequest& request) const {
  return connection_->Call(&Stub::Tokenize, request);
}

absl::StatusOr<v1::DetokenizeResponse> Client::Detokenize(
    const v1::DetokenizeRequest& request) const {
  return connection_->Call(&Stub::Detokenize, request);
}

absl::StatusOr<v1::GetModelInfoResponse> Client::GetModelInfo() const {
  return connection_->Call(&Stub::GetModelInfo, v1::GetModelInfoRequest());
}

absl::StatusOr<v1::GetCacheStatsResponse> Client::GetCacheStats() const {
  return connection_->Call(&Stub::GetCacheStats, v1::GetCacheStatsRequest());
}

absl::StatusOr<v1::ListWorkersResponse> Client::ListWorkers() const {
  return connection_->Call(&Stub::ListWorkers, v1::ListWorkersRequest());
}

void MergePiece(const v1::GenerateStreamResponse& piece, v1::GenerateResponse& response) {
  if (!piece.request_id().empty()) response.set_request_id(piece.request_id());
  if (piece.seed() != 0) response.set_seed(piece.seed());
  if (piece.has_usage()) *response.mutable_usage() = piece.usage();
  if (piece.has_timing()) *response.mutable_timing() = piece.timing();

  auto& choices = *response.mutable_choices();
  for (const v1::Choice& gain : piece.choices()) {
    const auto place =
        std::partition_point(choices.begin(), choices.end(),
                             [&](const auto& choice) { return choice.index() < gain.index(); });
    const int position = static_cast<int>(place - choices.begin());
    if (place == choices.end() || place->index() != gain.index()) {
      choices.Add()->set_index(gain.index());
      std::rotate(choices.pointer_begin() + position, choices.pointer_end() - 1,
                  choices.pointer_end());
    }
    v1::Choice& choice = choices[position];
    choice.mutable_text()->append(gain.text());
    choice.mutable_reasoning()->append(gain.reasoning());
    for (const v1::ToolCallPiece& call : gain.tool_calls()) MergeCallPiece(call, choice);
    choice.mutable_token_ids()->MergeFrom(gain.token_ids());
    choice.mutable_logprobs()->MergeFrom(gain.logprobs());
    if (gain.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
      choice.set_finish_reason(gain.finish_reason());
    }
  }
}

}  // namespace kvrelay
