// Finds out what a chat template expects and writes, by rendering a few short chats. Reading its
// source would not work, since templates have too many ways to say the same thing.
#pragma once

#include <absl/functional/function_ref.h>

#include <span>
#include <string>
#include <vector>

#include "common/text/template/conversation.h"

namespace kvrelay::jinja {

// Renders messages as they were sent. Gives an empty text if the template refuses them.
using RenderProbe =
    absl::FunctionRef<std::string(std::span<const ChatMessage>, const ContentSupportByRole&)>;

// A role takes parts if the template prints the text of each. Other templates would print the list
// itself, fail, or leave text out.
ContentSupportByRole ProbeContentSupport(RenderProbe render);

// See ChatMarkup::turn_breaks.
std::vector<std::string> ProbeTurnBreaks(RenderProbe render, const ContentSupportByRole& support);

}  // namespace kvrelay::jinja
