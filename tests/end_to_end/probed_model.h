#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "common/model/model.h"

namespace kvrelay::test {

using LogitRow = std::vector<float>;

// A real model that a test can watch, hold up and overrule from its own thread.
class ProbedModel final : public Model {
 public:
  explicit ProbedModel(std::unique_ptr<Model> model) : model_(std::move(model)) {}

  // Runs on the engine thread after each layer's KV is stored and announced.
  void OnLayer(std::function<void(int layer)> hook);

  // Replaces the logits of each position by what `edit` makes of them.
  void EditLogits(std::function<void(int position, std::span<float>)> edit);

  // Makes `output` by far the likeliest continuation of any prompt of this length.
  void Dictate(int num_prompt_tokens, std::vector<Token> output);

  // Every row of logits since the last call, in the order computed.
  std::vector<LogitRow> TakeLogits();

  // The most sequences that one forward pass has had.
  int largest_batch();

  // Overwrites the whole pool. The engine must be idle, with nothing cached.
  void FillPoolWithNan();

  const ModelInfo& info() const override { return model_->info(); }
  Rows Forward(const Batch& batch, KvStore& store,
               absl::FunctionRef<void(int)> on_layer_stored) override;
  std::span<const float> Embed(std::span<const Token> tokens) override {
    return model_->Embed(tokens);
  }

 private:
  const std::unique_ptr<Model> model_;
  std::vector<float> logits_;

  std::mutex mutex_;  // guards what follows
  std::function<void(int)> on_layer_ = [](int) {};
  std::function<void(int, std::span<float>)> edit_ = [](int, std::span<float>) {};
  std::vector<LogitRow> rows_;
  int largest_batch_ = 0;
  KvStore* store_ = nullptr;
};

}  // namespace kvrelay::test
