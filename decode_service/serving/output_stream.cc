#include "decode_service/serving/output_stream.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace kvrelay {

OutputStream::OutputStream(Engine& engine, const Tokenizer& tokenizer, const Generation& generation,
                           GenerationSink sink)
    : engine_(engine),
      request_id_(generation.request.id),
      seed_(generation.seed),
      keeps_kv_(generation.request.keep == Keep::kSnapshot),
      reports_resumed_(generation.reports_resumed),
      syntax_(generation.syntax),
      sink_(std::move(sink)) {
  const GenerateTask* const task = generation.request.generate();
  if (!task) return;
  stop_ = task->stop;
  needs_confirmation_ = task->needs_confirmation;
  choices_.reserve(task->num_choices);
  for (int i = 0; i < task->num_choices; ++i) {
    choices_.push_back(
        {ChoiceWriter(tokenizer, stop_, generation.stop_strings, generation.skip_special_tokens)});
  }
  if (!syntax_) return;
  // A resumed stream must give its calls the same ids, and a later turn with the same seed others.
  const std::span<const Token> prompt = generation.request.input.tokens;
  uint64_t id_seed = XXH3_64bits_withSeed(prompt.data(), prompt.size_bytes(), seed_);
  for (Choice& choice : choices_) choice.splitter.emplace(syntax_->NewParser(id_seed++));
}

ChoiceStep OutputStream::StepOf(int choice, Token token) {
  auto& [writer, splitter, has_ended] = choices_[choice];
  ChoiceStep step{choice, token};
  step.finish_reason = writer.Append(token, step.text);
  step.stop_string = writer.stop_string();
  has_ended = step.finish_reason != FinishReason::kNone;
  if (splitter) splitter->Split(writer.num_fed_bytes(), step);
  ++num_tokens_;
  return step;
}

absl::Status OutputStream::Resume(std::span<const ResumedChoice> resumed) {
  for (int choice = 0; choice < std::ssize(resumed); ++choice) {
    const auto& [tokens, has_finished] = resumed[choice];
    const ChoiceWriter& writer = choices_[choice].writer;
    for (const Token token : tokens) {
      ChoiceStep step = StepOf(choice, token);
      if (reports_resumed_) resumed_steps_.push_back(std::move(step));
      if (!choices_[choice].has_ended) continue;
      if (has_finished && writer.num_tokens() == std::ssize(tokens)) break;
      return InvalidArgument("resume goes on past token ", writer.num_tokens(), " of choice ",
                             choice, ", where this request ends on this worker");
    }
    choices_[choice].has_ended = has_finished;
  }
  return absl::OkStatus();
}

ChoiceStep OutputStream::Write(RequestHandle handle, OutputToken& token) {
  ChoiceStep step = StepOf(token.choice, token.token);
  step.logprobs = std::move(token.logprobs);
  const auto& [writer, splitter, has_ended] = choices_[token.choice];
  if (has_ended) has_written_all_ = std::ranges::all_of(choices_, &Choice::has_ended);
  // The engine checks every other stop rule itself.
  if (!step.stop_string.empty() && token.finish_reason != FinishReason::kStop) {
    engine_.StopAt(handle, token.choice, writer.num_tokens());
    return step;
  }
  if (needs_confirmation_) engine_.Confirm(handle, token.choice, writer.num_tokens());
  if (token.is_accepted_draft) ++num_accepted_drafts_;
  return step;
}

void OutputStream::Add(RequestUpdate update) {
  GenerationUpdate output{.prompt_logprobs = std::move(update.prompt_logprobs),
                          .resumed_steps = std::exchange(resumed_steps_, {}),
                          .usage = std::move(update.usage),
                          .timing = update.timing,
                          .request_id = request_id_,
                          .seed = seed_,
                          .outcome = std::move(update.outcome),
                          .kept = std::move(update.kept)};
  for (OutputToken& token : update.tokens) {
    if (!choices_[token.choice].has_ended) output.steps.push_back(Write(update.handle, token));
  }
  output.usage.num_completion_tokens = num_tokens_;
  output.usage.num_accepted_draft_tokens = num_accepted_drafts_;
  if (output.outcome) {
    // The engine runs on until it hears of a stop string, and may fail or be closed meanwhile. That
    // takes nothing from a caller who has all of the output and needs no KV.
    if (has_written_all_ && !keeps_kv_) output.outcome = absl::OkStatus();
    return std::exchange(sink_, nullptr)(std::move(output));
  }
  if (output.steps.empty() && output.prompt_logprobs.empty() && output.resumed_steps.empty())
    return;
  sink_(std::move(output));
}

}  // namespace kvrelay
