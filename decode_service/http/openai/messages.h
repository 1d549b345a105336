#pragma once

#include "decode_service/http/fields.h"
#include "decode_service/serving/prompt.h"

namespace kvrelay::http::openai {

// Reads `messages` and the fields that shape their template, such as the tools. Content stays as it
// was sent: the template decides which form it takes.
Chat ReadChat(Fields& fields);

}  // namespace kvrelay::http::openai
