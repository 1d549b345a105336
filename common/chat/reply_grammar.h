#pragma once

#include <absl/status/statusor.h>

#include <optional>

#include "common/base/constraint.h"
#include "common/chat/chat_format.h"
#include "common/chat/syntax.h"

namespace kvrelay::chat {

// Whether the calls in an answer need a grammar, whatever its content may be.
bool NeedsCallGrammar(const ChatOptions& options);

// Returns the structural tag for a whole answer: any reasoning, and then calls or content.
absl::StatusOr<Constraint> MakeReplyGrammar(const AnswerSyntax& syntax, const ChatOptions& options,
                                            const std::optional<Constraint>& content);

}  // namespace kvrelay::chat
