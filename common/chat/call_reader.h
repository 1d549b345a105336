#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/chat/syntax.h"

namespace kvrelay::chat {

// Follows one CallPattern through marked text as it arrives, and never goes back in it.
class CallReader {
 public:
  enum class State { kNeedsMore, kComplete, kMalformed };

  // The arguments must outlive this.
  CallReader(const AnswerSyntax& syntax, const CallPattern& pattern);

  // `text` starts where the call does, and must begin with the text of the last Read().
  State Read(std::string_view text);

  // How much of the text belongs to the call, or has been read before it proved malformed.
  size_t num_read() const { return offset_; }

  // The calls, without ids. They are final only in the state kComplete. If a grammar enforces
  // calls in JSON, each appears here as soon as its arguments begin, and then grows.
  const std::vector<ToolCall>& calls() const { return calls_; }
  bool is_streaming() const { return is_streaming_; }
  // While streaming, the offset of the first call that is not in calls() yet, if one has begun.
  std::optional<size_t> unreported_begin() const { return unreported_begin_; }

 private:
  State ReadStep(const CallStep& step);
  State ReadLiteral(std::string_view literal);
  State ReadWord();
  State ReadUpTo(std::string_view literal, bool is_xml);
  State ReadJsonValue(bool is_arguments);
  State ReadBareObject(std::string_view quote);
  void StreamJsonByte(bool is_arguments, int depth_before);
  bool TakeStep(const CallStep& step, std::string_view marked);

  const AnswerSyntax& syntax_;
  const CallPattern& pattern_;
  bool is_streaming_ = false;
  std::string_view text_;
  size_t offset_ = 0;
  size_t step_index_ = 0;
  size_t step_begin_ = 0;
  int depth_ = 0;
  bool in_string_ = false;
  bool is_escaped_ = false;
  std::string name_;
  std::vector<ToolCall> calls_;
  std::optional<size_t> unreported_begin_ = 0;
};

}  // namespace kvrelay::chat
