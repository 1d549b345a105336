#include "decode_service/serving/inference.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/engine/validate.h"
#include "decode_service/serving/answer.h"
#include "decode_service/serving/turn.h"

namespace kvrelay {

absl::Status Inference::Validate(std::span<const Generation> generations, Delivery delivery) const {
  for (const Generation& generation : generations) {
    KVRELAY_RETURN_IF_ERROR(generator_.Validate(generation));
  }
  return delivery == Delivery::kWhole ? generator_.ValidateWholeReply(generations)
                                      : absl::OkStatus();
}

void Inference::Generate(const Caller& caller, const GenerateRequest& request, Delivery delivery,
                         GenerationSink sink, const std::stop_token& cancel) const {
  if (!request.params.resumed.empty() && !request.params.seed) {
    return sink({.outcome = InvalidArgument("resume needs the seed that the stream reported")});
  }
  if (request.is_turn()) {
    const absl::Status status = TakeTurn(caller, request, delivery, sink, cancel);
    return sink({.outcome = status});
  }
  // The sink is shared, because it must also hear of a request that fails to start.
  const auto shared = std::make_shared<GenerationSink>(std::move(sink));
  const auto forward = [shared](GenerationUpdate update) { (*shared)(std::move(update)); };
  const absl::Status status = Start(caller, request, delivery, forward, cancel);
  if (!status.ok()) forward({.outcome = status});
}

absl::Status Inference::Start(const Caller& caller, const GenerateRequest& request,
                              Delivery delivery, GenerationSink sink,
                              const std::stop_token& cancel) const {
  if (cancel.stop_requested()) return CallerCancelled();
  Generation generation = MakeGeneration(request.params, caller, generator_.defaults());
  KVRELAY_RETURN_IF_ERROR(SetInputWithoutSession(encoder_, request, generation.request));
  KVRELAY_RETURN_IF_ERROR(ShapeOutput(encoder_, request.prompt, request.params, generation));
  KVRELAY_RETURN_IF_ERROR(Validate({&generation, 1}, delivery));
  return generator_.Launch(std::move(generation), std::move(sink), cancel);
}

absl::Status Inference::TakeTurn(const Caller& caller, const GenerateRequest& request,
                                 Delivery delivery, GenerationSink& on_steps,
                                 const std::stop_token& cancel) const {
  const std::vector<ResumedChoice>& resumed = request.params.resumed;
  Generation generation = MakeGeneration(request.params, caller, generator_.defaults());
  generation.reports_resumed = true;
  absl::StatusOr<Turn> turn = Turn::Begin(sessions_, encoder_, caller, request, generation, cancel);
  if (!turn.ok()) {
    // A caller that has the whole output of a turn that took effect has missed only its status.
    const bool has_all =
        !resumed.empty() && std::ranges::all_of(resumed, &ResumedChoice::has_finished);
    return absl::IsAlreadyExists(turn.status()) && has_all ? absl::OkStatus() : turn.status();
  }
  KVRELAY_RETURN_IF_ERROR(ShapeOutput(encoder_, request.prompt, request.params, generation));
  KVRELAY_RETURN_IF_ERROR(Validate({&generation, 1}, delivery));
  TurnOutput output;
  const auto record = [&](GenerationUpdate update) {
    for (const auto* steps : {&update.resumed_steps, &update.steps}) {
      for (const ChoiceStep& step : *steps) {
        output.tokens.push_back(step.token);
        AddToAnswer(step, output.answer);
      }
    }
    update.session_revision = turn->revision();
    on_steps(std::move(update));
  };
  KVRELAY_ASSIGN_OR_RETURN(const GenerationUpdate last,
                           generator_.Run(std::move(generation), cancel, record));
  return turn->Commit(*last.kept, output, cancel).status();
}

absl::StatusOr<CompletionBatch> Inference::PrepareBatch(const Caller& caller,
                                                        const BatchRequest& request,
                                                        Delivery delivery) const {
  KVRELAY_ASSIGN_OR_RETURN(CompletionBatch batch,
                           MakeBatch(request, caller, encoder_, generator_.defaults(),
                                     generator_.engine().limits().vocab_size));
  if (std::ssize(batch.generations) > max_requests_) {
    return InvalidArgument("prompt has more entries than the worker takes requests: ",
                           max_requests_, " (--max-requests)");
  }
  KVRELAY_RETURN_IF_ERROR(Validate(batch.generations, delivery));
  return batch;
}

void Inference::StartBatch(const CompletionBatch& batch, const BatchSink& sink,
                           const std::stop_token& cancel) const {
  for (int prompt = 0; prompt < std::ssize(batch.generations); ++prompt) {
    const absl::Status status =
        generator_.Launch(batch.generations[prompt], std::bind_front(sink, prompt), cancel);
    if (!status.ok()) return sink(prompt, {.outcome = status});
  }
}

absl::Status Inference::Interact(const Caller& caller, const GenerateRequest& request,
                                 InteractionChannel& channel, const std::stop_token& cancel) const {
  return RunInteraction(encoder_, generator_, sessions_, caller, request, channel, cancel);
}

absl::StatusOr<EmbeddedTokens> Inference::Embed(std::variant<std::string, std::vector<Token>> input,
                                                int64_t max_bytes) const {
  Engine& engine = generator_.engine();
  const ModelInfo& model = engine.model_info();
  const int max_tokens = static_cast<int>(max_bytes / sizeof(float) / model.hidden_size);
  if (const auto* const text = std::get_if<std::string>(&input)) {
    absl::StatusOr<std::vector<Token>> encoded =
        encoder_.tokenizer().Encode(*text, /*add_special_tokens=*/true, max_tokens);
    if (!encoded.ok()) return InvalidArgument("cannot embed: ", encoded.status().message());
    input = *std::move(encoded);
  }
  std::vector<Token>& tokens = std::get<std::vector<Token>>(input);
  KVRELAY_RETURN_IF_ERROR(ValidateTokens("token_ids", tokens, model.vocab_size));
  if (std::ssize(tokens) > max_tokens) {
    return InvalidArgument(tokens.size(), " tokens are too many for one reply; embed at most ",
                           max_tokens);
  }
  EmbeddingRows rows{engine.Embed(tokens), model.hidden_size};
  return EmbeddedTokens{std::move(tokens), std::move(rows)};
}

}  // namespace kvrelay
