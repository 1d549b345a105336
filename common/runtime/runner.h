#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <memory>
#include <span>
#include <vector>

#include "common/kv/kv_manager.h"
#include "common/kv/kv_memory_manager.h"
#include "common/model/model.h"
#include "common/runtime/speculation/draft_verifier.h"
#include "common/runtime/speculation/speculator.h"
#include "common/runtime/step.h"

namespace kvrelay {

// Does a step's work on the device: it moves KV, proposes drafts, runs the model and samples. It
// decides nothing about sequences or pages, and leaves all that its input points to as it was.
// Not thread-safe: it belongs to the engine thread.
class ModelRunner {
 public:
  static constexpr int kWarmUpTokens = 16;

  // `model` and `store` must outlive the runner. Without a `speculator` it takes no draft requests.
  ModelRunner(Model& model, KvStore& store, std::unique_ptr<Speculator> speculator);

  // Runs a short prompt and a decode step in pages of `kv`, with at most `max_tokens` in all.
  absl::Status WarmUp(KvManager& kv, int max_tokens);

  // Returns when the device is done, except with a pass that it starts ahead. Unless all sequences
  // sample, it calls `on_layer_stored` as soon as each layer's new KV can be read. The result is
  // valid until the next call.
  StepOutput& Submit(const StepInput& input, absl::FunctionRef<void(int layer)> on_layer_stored);

  // Does only the input's `kv_ops` and `released_drafts`, for a caller that cannot wait for the
  // next Submit(). The output of that call reports the ops that failed.
  void RunPending(const StepInput& input);

  // Returns the input embeddings, [tokens.size(), hidden_size].
  std::vector<float> Embed(std::span<const Token> tokens);

  // The memory of the draft model's KV, or null if there is no draft model.
  KvMemoryManager* draft_memory();
  // The time that a prompt's token takes through all layers, as a moving average.
  double seconds_per_token() const { return seconds_per_token_; }

 private:
  void RunPass(const StepInput& input, absl::FunctionRef<void(int layer)> on_layer_stored);
  Rows Forward(std::span<const SequenceInput> sequences,
               absl::FunctionRef<void(int layer)> on_layer_stored);
  Rows ForwardInParts(std::span<const SequenceInput> sequences,
                      absl::FunctionRef<void(int layer)> on_layer_stored);
  void SampleAndRunAhead(const StepInput& input, Rows logits);
  void FinishStartedPass();
  void AddToBatch(const SequenceInput& sequence, bool wants_logits);
  void NoteTokenTime(double num_tokens, bool has_streams, Duration elapsed);

  Model& model_;
  KvStore& store_;
  const std::unique_ptr<Speculator> speculator_;
  const std::unique_ptr<Sampler> sampler_;
  DraftVerifier verifier_;
  double seconds_per_token_ = 0;
  double num_timed_tokens_ = 0;
  Duration drafting_time_{};  // Spent on the drafts of the next pass.
  std::vector<SwapInFailure> unreported_failures_;

  // The logits of the latest pass that was started ahead, and whether that may still be running.
  Rows started_logits_;
  bool is_running_ahead_ = false;
  TimePoint last_pass_end_;

  Batch batch_;
  std::vector<Token> tokens_;
  std::vector<float> residuals_;  // Those of `batch_`, if it runs only some layers.
  StepOutput output_;
};

}  // namespace kvrelay
