#pragma once

#include <absl/status/status.h>

#include <cstdint>

#include "common/base/caller.h"
#include "common/engine/request.h"
#include "common/text/stop_matcher.h"
#include "decode_service/serving/generate_request.h"
#include "decode_service/serving/generation_config.h"
#include "decode_service/serving/prompt_encoder.h"

namespace kvrelay {

// A request for the engine, with the settings that the engine does not know because they are about
// text or about the reply.
struct Generation {
  Request request;
  StopStrings stop_strings;
  bool ignore_eos = false;
  bool skip_special_tokens = true;
  bool reports_resumed = false;
  uint64_t seed = 0;  // Replies report it even if the task samples nothing.
  // The Generator compiles this into the task's grammar.
  std::optional<Constraint> constraint;
  // Null if all of the output is content.
  std::shared_ptr<const ReplySyntax> syntax;

  // The task must be a GenerateTask.
  GenerateTask& task() { return std::get<GenerateTask>(request.task); }
  const GenerateTask& task() const { return std::get<GenerateTask>(request.task); }
};

// A generation without its input yet. What `params` leaves open comes from the model's `defaults`,
// and an absent id or seed is made up.
Generation MakeGeneration(const GenerateParams& params, const Caller& caller,
                          const GenerationDefaults& defaults);

// Sets how the output is constrained and parsed, once the input of `generation` holds `prompt`.
absl::Status ShapeOutput(const PromptEncoder& encoder, const Prompt& prompt,
                         const GenerateParams& params, Generation& generation);

// Bounds the number of stop strings, and the length of each.
absl::Status ValidateStopStrings(const StopStrings& strings);

}  // namespace kvrelay
