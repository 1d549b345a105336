#pragma once

#include <optional>
#include <string>
#include <vector>

#include "decode_service/serving/generate_request.h"

namespace kvrelay::http::anthropic {

// A content block of a reply, or a piece of one.
struct ContentBlock {
  enum class Kind { kThinking, kText, kToolUse };

  Kind kind = Kind::kText;
  bool is_first_piece = true;
  std::string text;  // For a call, its arguments.
  // Only in the first piece of a call.
  std::string id;
  std::string name;
};

// Cuts the steps of an answer into blocks that follow one another, for whole replies and streams
// alike. Not thread-safe.
class BlockCutter {
 public:
  // Each piece begins a block, or continues the block of the piece before it.
  std::vector<ContentBlock> Cut(const ChoiceStep& step);

  bool has_calls() const { return num_calls_ > 0; }

 private:
  std::optional<ContentBlock::Kind> last_kind_;
  int num_calls_ = 0;
};

}  // namespace kvrelay::http::anthropic
