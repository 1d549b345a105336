// Splits an answer into reasoning, content and tool calls while it is generated.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/token.h"

namespace kvrelay {

// A piece of a tool call. Only a call's first piece has its id and its name.
struct ToolCallDelta {
  int index = 0;  // Counts the calls of one answer.
  std::string id;
  std::string name;
  std::string arguments;  // A call's pieces add up to a JSON object, unless the answer is cut off.
};

// What some more tokens have added to an answer. All of its text is valid UTF-8.
struct ReplyDelta {
  std::string reasoning;
  std::string content;
  std::vector<ToolCallDelta> calls;
};

// Parses one answer. It holds text back only while that may still turn out to be markup, and gives
// back as content whatever it cannot parse. A call is passed on as it is written only if a grammar
// guarantees its form, and otherwise once it is whole. Not thread-safe.
class ReplyParser {
 public:
  virtual ~ReplyParser() = default;

  // Takes the next token, and appends to `delta`. `text` is what the token adds to the answer's
  // text: nothing for a special token that is skipped or for the first bytes of a character, and
  // less than its spelling if a stop string has cut it.
  virtual void Push(Token token, std::string_view text, ReplyDelta& delta) = 0;
  // Ends the answer, and appends what was held back.
  virtual void Finish(ReplyDelta& delta) = 0;
};

// How the answers to one prompt are to be parsed. Immutable and thread-safe.
class ReplySyntax {
 public:
  virtual ~ReplySyntax() = default;

  // The ids of the calls depend only on `id_seed` and their index. This must outlive the parser.
  virtual std::unique_ptr<ReplyParser> NewParser(uint64_t id_seed) const = 0;
};

}  // namespace kvrelay
