#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "common/base/constraint.h"
#include "common/base/model_files.h"
#include "common/base/token.h"
#include "common/chat/reply_parser.h"
#include "common/text/template/chat_template.h"
#include "common/text/tokenizer.h"

namespace kvrelay {

// Checks the tools and the choice among them. An error begins with the field that is at fault.
absl::Status ValidateTools(const ChatOptions& options);

// The grammar compiler's error has these words if a strict tool's schema is what it refuses.
inline constexpr char kToolSchemaLabel[] = "the parameters of the tool";

// How to generate and read the answer to one chat.
struct ReplyPlan {
  // Null if the answer is nothing but content. The ChatFormat must outlive it.
  std::shared_ptr<const ReplySyntax> syntax;
  // For the whole answer: it leaves reasoning free, and covers the calls as well as the content.
  std::optional<Constraint> constraint;
};

// How one model writes tools, tool calls and reasoning. Immutable and thread-safe.
class ChatFormat {
 public:
  // Finds the format of the model in `folder`, and confirms it by rendering a call and parsing that
  // back. A model for which none is confirmed gets the generic format. `tokenizer` and
  // `chat_template` must outlive the result.
  static absl::StatusOr<std::unique_ptr<ChatFormat>> Detect(const ModelFiles& files,
                                                            const Tokenizer& tokenizer,
                                                            const ChatTemplate& chat_template);
  ~ChatFormat();

  // Like ChatTemplate::Render(), but it checks the tools, and makes sure that the prompt holds
  // them, every earlier call and every result, whatever the template would leave out.
  absl::StatusOr<SourcedText> Render(std::span<const ChatMessage> messages,
                                     const ChatOptions& options) const;

  // `prompt` is the tokens that the answer follows. `content` is the caller's constraint on the
  // answer's content.
  absl::StatusOr<ReplyPlan> PlanReply(const ChatOptions& options, std::span<const Token> prompt,
                                      const std::optional<Constraint>& content) const;

  // Such as "hermes" or "generic".
  const std::string& name() const;

 private:
  struct Parts;
  explicit ChatFormat(std::unique_ptr<const Parts> parts);

  std::unique_ptr<const Parts> parts_;
};

}  // namespace kvrelay
