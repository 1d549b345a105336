#include "decode_service/serving/generator.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <memory>
#include <utility>

#include "common/base/status.h"
#include "common/engine/validate.h"
#include "decode_service/serving/output_stream.h"
#include "decode_service/serving/reply_limits.h"

namespace kvrelay {
namespace {

// The engine waits if the output thread is this far behind. That thread never waits for a client.
constexpr size_t kMaxQueuedUpdates = 512;

}  // namespace

Generator::Generator(Engine& engine, const Tokenizer& tokenizer, KvSource* source,
                     GenerationDefaults defaults)
    : engine_(engine),
      tokenizer_(tokenizer),
      source_(source),
      defaults_(std::move(defaults)),
      output_thread_([this](const std::stop_token& stop) { RunOutputThread(stop); }) {
  const auto can_be_sampled = [this](Token token) {
    return token >= 0 && token < engine_.limits().vocab_size;
  };
  std::erase_if(defaults_.sampling.logit_bias,
                [&](const auto& bias) { return !can_be_sampled(bias.first); });
  const auto add = [&](std::span<const Token> tokens) {
    for (const Token token : tokens) {
      if (can_be_sampled(token) && std::ranges::count(eos_tokens_, token) == 0) {
        eos_tokens_.push_back(token);
      }
    }
  };
  add(engine.model_info().eos_tokens);
  add(tokenizer.eos_tokens());
}

Generator::~Generator() {
  output_thread_.request_stop();
  output_tasks_.Post([] {});  // Wakes the thread.
}

void Generator::RunOutputThread(const std::stop_token& stop) {
  while (!stop.stop_requested() || num_open_ > 0) {
    if (output_tasks_.WaitFor(std::chrono::hours(1))) output_tasks_.RunAll();
  }
}

absl::Status Generator::Validate(const Generation& generation) const {
  KVRELAY_RETURN_IF_ERROR(ValidateStopStrings(generation.stop_strings));
  return ValidateRequest(generation.request, engine_.limits(), engine_.model_info());
}

absl::Status Generator::ValidateWholeReply(std::span<const Generation> generations) const {
  int64_t num_entries = 0;
  for (const Generation& generation : generations) {
    const GenerateTask* const task = generation.request.generate();
    if (!task) continue;
    // An open-ended choice usually ends long before the context limit. If it does not, the limit on
    // the reply is met as it grows.
    const StopRules& stop = task->stop;
    const bool is_open_ended = stop.max_tokens == defaults_.max_tokens && !generation.ignore_eos;
    const int64_t num_tokens =
        std::min(is_open_ended ? stop.min_tokens : stop.max_tokens,
                 RoomForOutput(generation.request, engine_.limits(), engine_.model_info()));
    num_entries += num_tokens * task->num_choices * EntriesPerToken(task->num_logprobs);
  }
  return ValidateReplySize(num_entries);
}

void Generator::FillInTask(Generation& generation) const {
  generation.request.input.source = source_;
  if (!generation.request.generate()) return;
  const int room = RoomForOutput(generation.request, engine_.limits(), engine_.model_info());
  GenerateTask& task = generation.task();
  task.stop.max_tokens = std::min(task.stop.max_tokens, room);
  if (!generation.ignore_eos) {
    task.stop.tokens.insert(task.stop.tokens.end(), eos_tokens_.begin(), eos_tokens_.end());
  }
  task.needs_confirmation = !generation.stop_strings.empty();
}

absl::StatusOr<RequestHandle> Generator::Start(Generation generation, GenerationSink sink,
                                               std::stop_token cancel) {
  KVRELAY_RETURN_IF_ERROR(Validate(generation));
  FillInTask(generation);
  const auto stream =
      std::make_shared<OutputStream>(engine_, tokenizer_, generation, std::move(sink));
  if (const GenerateTask* task = generation.request.generate()) {
    KVRELAY_RETURN_IF_ERROR(stream->Resume(task->resumed));
  }
  // The engine thread only posts each update to the output thread.
  auto forward = [this, stream](const RequestUpdate& update) {
    output_tasks_.PostWhenRoom(kMaxQueuedUpdates, [this, stream, copy = update]() mutable {
      if (copy.outcome) --num_open_;
      stream->Add(std::move(copy));
    });
  };
  ++num_open_;
  absl::StatusOr<RequestHandle> handle =
      engine_.Submit(std::move(generation.request), std::move(forward), std::move(cancel));
  if (!handle.ok()) --num_open_;
  return handle;
}

absl::StatusOr<GenerationUpdate> Generator::Run(Generation generation, std::stop_token cancel,
                                                GenerationSink on_steps) {
  std::promise<GenerationUpdate> promise;
  std::future<GenerationUpdate> future = promise.get_future();
  auto sink = [&on_steps, promise = std::move(promise)](GenerationUpdate update) mutable {
    if (on_steps && !(update.steps.empty() && update.resumed_steps.empty())) {
      on_steps({.steps = std::exchange(update.steps, {}),
                .resumed_steps = std::exchange(update.resumed_steps, {}),
                .usage = update.usage,
                .timing = update.timing,
                .request_id = update.request_id,
                .seed = update.seed});
    }
    if (update.outcome) promise.set_value(std::move(update));
  };
  KVRELAY_RETURN_IF_ERROR(
      Start(std::move(generation), std::move(sink), std::move(cancel)).status());
  GenerationUpdate last = future.get();
  KVRELAY_RETURN_IF_ERROR(*last.outcome);
  return last;
}

}  // namespace kvrelay
