#pragma once

#include "decode_service/http/fields.h"
#include "decode_service/serving/prompt.h"

namespace kvrelay::http::openai {

// Reads `messages` and the fields that shape their template. Content and the arguments of tool
// calls stay as they were sent: the template decides which form they take.
Chat ReadChat(Fields& fields);

}  // namespace kvrelay::http::openai
