#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <span>
#include <stop_token>
#include <vector>

#include "common/engine/engine.h"
#include "common/engine/generation.h"

namespace kvrelay {

// Keeps only the likeliest token, which is what a top_p of 0 means to transformers and OpenAI.
inline constexpr float kLeastTopP = 1e-9f;

// The settings for which a model may have its own default, as far as a request gives them.
struct GivenSettings {
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int> top_k;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<int> min_tokens;
  std::optional<int> max_tokens;
};

// The model's own settings, for whatever a request leaves open.
struct GenerationDefaults {
  SamplingParams sampling;
  StopParams stop;

  // Sets each of the GivenSettings in `request`, to the given value or else the model's. Adds the
  // model's logit biases and stop strings where `request` has none of its own.
  void Apply(const GivenSettings& given, GenerationRequest& request) const;
};

// Starts generations on an engine. Thread-safe. What it is given must outlive the generations.
class Generator {
 public:
  // Without a `source`, every prompt is computed here.
  Generator(Engine& engine, const Tokenizer& tokenizer, KvSource* source,
            GenerationDefaults defaults = {});

  absl::Status Validate(const GenerationRequest& request) const;
  // For valid requests whose output is held until it makes one reply. Refuses them at once if the
  // length that they ask for is past kMaxReplyEntries.
  absl::Status ValidateWholeReply(std::span<const GenerationRequest> requests) const;

  // Validates and queues the request. Unless that fails, `sink` hears of every token and then, in
  // its last call, of the outcome.
  absl::Status Start(GenerationRequest request, GenerationSink sink,
                     std::stop_token cancel = {}) const;

  // The same, but waits for the end and returns the last update. Only `on_steps` gets any tokens,
  // and it gets no outcome.
  absl::StatusOr<GenerationUpdate> Run(GenerationRequest request, std::stop_token cancel,
                                       GenerationSink on_steps = nullptr) const;

  const Tokenizer& tokenizer() const { return tokenizer_; }
  // The model's and the tokenizer's together.
  const std::vector<Token>& eos_tokens() const { return eos_tokens_; }
  // Whoever builds a request from a caller's fields applies these.
  const GenerationDefaults& defaults() const { return defaults_; }

 private:
  Engine& engine_;
  const Tokenizer& tokenizer_;
  KvSource* const source_;
  GenerationDefaults defaults_;
  std::vector<Token> eos_tokens_;
};

}  // namespace kvrelay
