#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "common/chat/arguments.h"
#include "common/chat/formats.h"
#include "common/chat/markers.h"
#include "common/chat/reply_parser.h"

namespace kvrelay::chat {

// Where in an answer the prompt ends.
enum class AnswerStart { kBeginning, kInReasoning, kAfterReasoning, kInContent };

// Everything that the parser and the grammar need to know about the answers to one prompt.
struct AnswerSyntax final : ReplySyntax {
  std::unique_ptr<ReplyParser> NewParser(uint64_t id_seed) const override;

  Markers markers;
  // Both are marked. There are no patterns if calls are not parsed.
  ReasoningFormat reasoning;
  CallFormat calls;
  std::map<std::string, ParameterTypes, std::less<>> tools;
  AnswerStart start = AnswerStart::kBeginning;
  bool is_continued =
      false;  // Whether the prompt holds the first text of the part that it ends in.
  bool allows_parallel_calls = true;
  bool is_call_enforced = false;  // Whether a grammar allows nothing but well-formed calls.
  bool is_content_constrained = false;
};

inline constexpr size_t kMaxToolNameBytes = 128;

bool IsToolNameByte(char byte);

// Returns nine letters and digits, which is the one form of id that every template takes.
std::string MakeCallId(uint64_t seed, uint64_t index);

}  // namespace kvrelay::chat
