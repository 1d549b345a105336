#pragma once

#include "common/base/model_files.h"
#include "common/chat/formats.h"
#include "common/chat/replay.h"
#include "common/text/template/chat_template.h"
#include "common/text/tokenizer.h"

namespace kvrelay::chat {

// What rendering a few short chats reveals about a model. The formats are not marked.
struct Detected {
  CallFormat calls;
  ReasoningFormat reasoning;
  // A model may have a template of its own for chats with tools.
  TemplateAbilities with_tools;
  TemplateAbilities without_tools;
};

// Never fails: what cannot be confirmed gives way to the generic format.
Detected DetectFormats(const ModelFiles& files, const Tokenizer& tokenizer,
                       const ChatTemplate& chat_template);

}  // namespace kvrelay::chat
