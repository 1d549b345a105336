// The bodies of completions, as generations. Values are checked later, by the engine's validator.
#pragma once

#include <string>
#include <vector>

#include "common/engine/generator.h"
#include "common/engine/request.h"
#include "decode_service/http/fields.h"
#include "decode_service/serving/prompt_encoder.h"

namespace kvrelay::openai {

struct Completion {
  bool is_chat = false;
  bool streams = false;
  bool streams_usage = false;         // in a chunk of its own, at the end
  bool streams_usage_always = false;  // in every chunk too
  int num_choices = 1;                // of each prompt
  std::vector<GenerationRequest> prompts;
  std::vector<std::string> echoes;  // the text of each prompt, if it is to be echoed
};

// `base` is what each generation starts out as. Faults go to `fields`.
Completion ReadCompletion(Fields& fields, const PromptEncoder& encoder, GenerationRequest base,
                          const GenerationDefaults& defaults = {});
Completion ReadChatCompletion(Fields& fields, const PromptEncoder& encoder, GenerationRequest base,
                              const GenerationDefaults& defaults = {});

// Fails `fields` for each known field that would change the answer and cannot be honoured.
void RefuseUnsupported(Fields& fields);

}  // namespace kvrelay::openai
