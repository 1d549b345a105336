#include "decode_service/serving/completion_batch.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/engine/validate.h"

namespace kvrelay {
namespace {

constexpr int kMaxEchoedEntries = 2 << 20;

// Turns an echo that asks for no output into a task that samples nothing. Its sampling settings
// then have no effect, but must be valid all the same.
absl::Status DropEmptyOutput(Generation& generation, int vocab_size) {
  GenerateTask task = generation.task();
  if (task.stop.max_tokens != 0 || task.stop.min_tokens != 0) return absl::OkStatus();
  task.stop.max_tokens = 1;
  KVRELAY_RETURN_IF_ERROR(ValidateGenerateTask(task, vocab_size));
  generation.request.task =
      task.num_logprobs ? Task(ScoreTask{*task.num_logprobs}) : Task(FillTask{});
  return absl::OkStatus();
}

absl::Status ValidateEchoSize(const CompletionBatch& batch, int num_logprobs) {
  double num_entries = 0;
  for (const Generation& generation : batch.generations) {
    num_entries += static_cast<double>(generation.request.input.tokens.size()) * batch.num_choices *
                   (1 + std::clamp(num_logprobs, 0, kMaxLogprobs));
  }
  if (num_entries <= kMaxEchoedEntries) return absl::OkStatus();
  return InvalidArgument(
      "echo would be too large: prompt tokens times n times (logprobs + 1) may come to ",
      kMaxEchoedEntries);
}

}  // namespace

absl::StatusOr<CompletionBatch> MakeBatch(const BatchRequest& request, const Caller& caller,
                                          const PromptEncoder& encoder, GenerationDefaults defaults,
                                          int vocab_size) {
  GenerateParams params = request.params;
  const int64_t num_prompts = std::ssize(request.prompts);
  if (num_prompts > 1 && num_prompts * std::max(1, params.num_choices) > kMaxChoicesInBatch) {
    return InvalidArgument("prompt has too many entries: times n, they may come to ",
                           kMaxChoicesInBatch);
  }
  defaults.max_tokens = std::min(defaults.max_tokens, request.default_max_tokens);
  CompletionBatch batch{.num_choices = params.num_choices,
                        .scores_prompts = request.echoes && params.num_logprobs};
  for (const Prompt& prompt : request.prompts) {
    Generation& generation =
        batch.generations.emplace_back(MakeGeneration(params, caller, defaults));
    params.request_id = generation.request.id;
    // Checked this early, since each prompt gets a copy of the stop tokens.
    KVRELAY_RETURN_IF_ERROR(ValidateStopSizes(generation.task().stop));
    absl::StatusOr<std::vector<Token>> tokens =
        encoder.Encode(prompt, request.add_special_tokens, PromptLength::kWithinContext);
    if (!tokens.ok()) {
      return std::holds_alternative<Chat>(prompt) ? Annotate(tokens.status(), "messages")
                                                  : tokens.status();
    }
    if (request.echoes) {
      const auto* const text = std::get_if<std::string>(&prompt);
      batch.echoes.push_back(
          text ? *text : encoder.tokenizer().Decode(*tokens, params.skip_special_tokens));
      generation.task().scores_input = batch.scores_prompts;
      KVRELAY_RETURN_IF_ERROR(DropEmptyOutput(generation, vocab_size));
    }
    generation.request.input.tokens = *std::move(tokens);
    KVRELAY_RETURN_IF_ERROR(ShapeOutput(encoder, prompt, params, generation));
  }
  if (request.echoes) {
    KVRELAY_RETURN_IF_ERROR(ValidateEchoSize(batch, params.num_logprobs.value_or(0)));
  }
  return batch;
}

}  // namespace kvrelay
