#pragma once

#include <absl/status/statusor.h>

#include <stop_token>

#include "common/engine/engine.h"
#include "common/engine/generation.h"

namespace kvrelay {

// Starts generations on an engine. Thread-safe. What it is given must outlive the generations.
class Generator {
 public:
  // Without a `source`, every prompt is computed here.
  Generator(Engine& engine, const Tokenizer& tokenizer, KvSource* source);

  absl::Status Validate(const GenerationRequest& request) const;

  // Validates and queues the request. Unless that fails, `sink` hears of every token and then, in
  // its last call, of the outcome.
  absl::Status Start(GenerationRequest request, GenerationSink sink,
                     std::stop_token cancel = {}) const;

  // The same, but waits for the end and returns the last update. Only `on_steps` gets any tokens,
  // and it gets no outcome.
  absl::StatusOr<GenerationUpdate> Run(GenerationRequest request, std::stop_token cancel,
                                       GenerationSink on_steps = nullptr) const;

  // The model's and the tokenizer's together.
  const std::vector<Token>& eos_tokens() const { return eos_tokens_; }

 private:
  Engine& engine_;
  const Tokenizer& tokenizer_;
  KvSource* const source_;
  std::vector<Token> eos_tokens_;
};

}  // namespace kvrelay
