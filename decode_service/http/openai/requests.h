// Reads the bodies of completion requests. The serving layer checks the values later.
#pragma once

#include <string>

#include "decode_service/http/fields.h"
#include "decode_service/http/openai/reply_format.h"
#include "decode_service/serving/completion_batch.h"

namespace kvrelay::http::openai {

struct CompletionRequest {
  ReplyFormat format;
  BatchRequest batch;
  std::string grammar_field;  // The field that is at fault if the answer's grammar is refused.
};

// Both leave their faults in `fields`.
CompletionRequest ReadCompletion(Fields& fields);
CompletionRequest ReadChatCompletion(Fields& fields);

// Fails `fields` for each known field that would change the answer and cannot be honoured.
void RefuseUnsupported(Fields& fields);

}  // namespace kvrelay::http::openai
