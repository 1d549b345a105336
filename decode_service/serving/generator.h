#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <optional>
#include <span>
#include <stop_token>
#include <thread>
#include <vector>

#include "common/base/task_queue.h"
#include "common/engine/engine.h"
#include "common/grammar/grammar_compiler.h"
#include "common/text/tokenizer.h"
#include "decode_service/serving/generation.h"
#include "decode_service/serving/request_log.h"

namespace kvrelay {

// Runs generations on an engine, and turns the engine's token ids into text. It does that on a
// thread of its own, the output thread, so that text and replies do not delay a step. Thread-safe.
class Generator {
 public:
  // Without a `source`, every prompt is computed here. The first three arguments must outlive this.
  Generator(Engine& engine, const Tokenizer& tokenizer, KvSource* source,
            GenerationDefaults defaults = {});
  // Waits until every generation has had its outcome, which closing the engine brings about.
  ~Generator();

  absl::Status Validate(const Generation& generation) const;
  // For valid generations whose output is held until it makes one reply. Refuses them at once if
  // the length that they ask for is past kMaxReplyEntries.
  absl::Status ValidateWholeReply(std::span<const Generation> generations) const;

  // Validates and queues a generation that has no constraint. Unless that fails, `sink` hears of
  // every token and then, in its last call, of the outcome.
  absl::StatusOr<RequestHandle> Start(Generation generation, GenerationSink sink,
                                      std::stop_token cancel = {});

  // Like Start(), for any generation. One with a constraint is queued only when its grammar has
  // been compiled, which this does not wait for; `sink` hears of any failure from then on.
  absl::Status Launch(Generation generation, GenerationSink sink, std::stop_token cancel = {});

  // Like Launch(), but waits for the end and returns the last update, or its error. Only `on_steps`
  // gets any steps, and it gets no outcome.
  absl::StatusOr<GenerationUpdate> Run(Generation generation, std::stop_token cancel,
                                       GenerationSink on_steps = nullptr);

  Engine& engine() const { return engine_; }
  // The end-of-sequence tokens of the model and of the tokenizer.
  const std::vector<Token>& eos_tokens() const { return eos_tokens_; }
  const GenerationDefaults& defaults() const { return defaults_; }
  const RequestLog& log() const { return log_; }
  GrammarCompiler::Stats grammar_stats() const { return grammars_->stats(); }

 private:
  // Adds to a valid generation what the engine does not work out itself.
  void FillInTask(Generation& generation) const;
  absl::StatusOr<RequestHandle> Submit(Generation generation, GenerationSink sink,
                                       std::stop_token cancel);
  void StartWithGrammar(GrammarCompiler::Result grammar, Generation generation, GenerationSink sink,
                        std::stop_token cancel);
  void RunOutputThread(const std::stop_token& stop);

  Engine& engine_;
  const Tokenizer& tokenizer_;
  KvSource* const source_;
  GenerationDefaults defaults_;
  const std::vector<Token> eos_tokens_;
  RequestLog log_;
  TaskQueue output_tasks_;
  std::atomic<int> num_open_ = 0;  // Generations whose outcome has not been passed on yet.
  std::optional<GrammarCompiler> grammars_;  // Absent only during destruction.
  std::jthread output_thread_;               // Last, since it uses all of the above.
};

// Whether a generation has ended with `outcome` because its constraint cannot be compiled.
bool IsGrammarRefusal(const absl::Status& outcome);

}  // namespace kvrelay
