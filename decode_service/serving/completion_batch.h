// Several prompts that are completed with the same settings, as the OpenAI API allows.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "common/base/caller.h"
#include "decode_service/serving/generation.h"
#include "decode_service/serving/prompt_encoder.h"

namespace kvrelay {

// The limit on the choices of all prompts together, if there are several prompts.
inline constexpr int kMaxChoicesInBatch = 1024;

struct BatchRequest {
  std::vector<Prompt> prompts;  // Each is a text, token ids or a chat.
  GenerateParams params;
  bool add_special_tokens = true;  // To a text.
  // Whether each choice begins with its prompt. With logprobs, the prompt is then scored too, and a
  // max_tokens of 0 is allowed.
  bool echoes = false;
  // The limit for a request without max_tokens, unless the model's own is lower.
  int default_max_tokens = StopRules::kNoLimit;
};

struct CompletionBatch {
  std::vector<Generation> generations;  // One for each prompt. They share one id.
  std::vector<std::string> echoes;      // The text of each prompt, if it is echoed.
  int num_choices = 1;                  // Of each prompt.
  bool scores_prompts = false;
};

// Tokenises the prompts, and bounds the size of the batch. Each generation is still to be
// validated.
absl::StatusOr<CompletionBatch> MakeBatch(const BatchRequest& request, const Caller& caller,
                                          const PromptEncoder& encoder, GenerationDefaults defaults,
                                          int vocab_size);

}  // namespace kvrelay
