#include "decode_service/serving/generator.h"

#include <absl/strings/cord.h>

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

constexpr char kGrammarRefusalPayload[] = "kvrelay/grammar-refusal";

std::vector<Token> EosTokensOf(const Engine& engine, const Tokenizer& tokenizer) {
  std::vector<Token> tokens;
  for (const auto source :
       {std::span<const Token>(engine.model_info().eos_tokens), tokenizer.eos_tokens()}) {
    for (const Token token : source) {
      const bool can_be_sampled = token >= 0 && token < engine.limits().vocab_size;
      if (can_be_sampled && std::ranges::count(tokens, token) == 0) tokens.push_back(token);
    }
  }
  return tokens;
}

}  // namespace

Generator::Generator(Engine& engine, const Tokenizer& tokenizer, KvSource* source,
                     GenerationDefaults defaults)
    : engine_(engine),
      tokenizer_(tokenizer),
      source_(source),
      defaults_(std::move(defaults)),
      eos_tokens_(EosTokensOf(engine, tokenizer)),
      grammars_(std::in_place, tokenizer, engine.limits().vocab_size, eos_tokens_),
      output_thread_([this](const std::stop_token& stop) { RunOutputThread(stop); }) {
  std::erase_if(defaults_.sampling.logit_bias, [this](const auto& bias) {
    return bias.first < 0 || bias.first >= engine_.limits().vocab_size;
  });
}

Generator::~Generator() {
  grammars_.reset();  // Fails the generations that still wait for their grammars.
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
  const RequestLog::Handle entry = log_.Add(generation.request);
  auto logging_sink = [this, entry, sink = std::move(sink)](GenerationUpdate update) mutable {
    log_.Update(entry, update);
    sink(std::move(update));
  };
  absl::StatusOr<RequestHandle> handle =
      Submit(std::move(generation), std::move(logging_sink), std::move(cancel));
  if (!handle.ok()) log_.Refuse(entry, handle.status());
  return handle;
}

absl::StatusOr<RequestHandle> Generator::Submit(Generation generation, GenerationSink sink,
                                                std::stop_token cancel) {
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

absl::Status Generator::Launch(Generation generation, GenerationSink sink, std::stop_token cancel) {
  if (!generation.constraint) {
    return Start(std::move(generation), std::move(sink), std::move(cancel)).status();
  }
  KVRELAY_RETURN_IF_ERROR(Validate(generation));
  const Constraint constraint = *std::exchange(generation.constraint, std::nullopt);
  const Tenant tenant = generation.request.tenant;
  ++num_open_;
  auto start = [this, generation = std::move(generation), sink = std::move(sink),
                cancel](GrammarCompiler::Result grammar) mutable {
    StartWithGrammar(std::move(grammar), std::move(generation), std::move(sink), std::move(cancel));
  };
  grammars_->Compile(constraint, tenant, std::move(start), cancel);
  return absl::OkStatus();
}

void Generator::StartWithGrammar(GrammarCompiler::Result grammar, Generation generation,
                                 GenerationSink sink, std::stop_token cancel) {
  // The sink is shared, because it must also hear of a generation that fails to start.
  auto shared = std::make_shared<GenerationSink>(std::move(sink));
  absl::Status status = grammar.status();
  if (absl::IsInvalidArgument(status)) status.SetPayload(kGrammarRefusalPayload, absl::Cord());
  if (status.ok()) {
    generation.task().grammar = *std::move(grammar);
    const auto forward = [shared](GenerationUpdate update) { (*shared)(std::move(update)); };
    status = Start(std::move(generation), forward, std::move(cancel)).status();
  }
  output_tasks_.Post([this, shared = std::move(shared), status] {
    --num_open_;
    if (!status.ok()) (*shared)({.outcome = status});
  });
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
  KVRELAY_RETURN_IF_ERROR(Launch(std::move(generation), std::move(sink), std::move(cancel)));
  GenerationUpdate last = future.get();
  KVRELAY_RETURN_IF_ERROR(*last.outcome);
  return last;
}

bool IsGrammarRefusal(const absl::Status& outcome) {
  return outcome.GetPayload(kGrammarRefusalPayload).has_value();
}

}  // namespace kvrelay
