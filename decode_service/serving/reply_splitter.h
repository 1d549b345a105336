#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <string>
#include <utility>

#include "common/chat/reply_parser.h"
#include "decode_service/serving/generate_request.h"

namespace kvrelay {

// Takes one choice's steps from a ChoiceWriter to a ReplyParser. The writer holds back text that
// may begin a stop string, and the parser needs each token together with its text. So a token waits
// here until all of its text has come. Not thread-safe.
class ReplySplitter {
 public:
  explicit ReplySplitter(std::unique_ptr<ReplyParser> parser) : parser_(std::move(parser)) {}

  // Divides the text of `step` into reasoning, content and calls. `text_end` is
  // ChoiceWriter::num_fed_bytes() after the step's token.
  void Split(size_t text_end, ChoiceStep& step);

 private:
  struct Waiting {
    Token token;
    size_t num_bytes;  // of its text
  };

  std::unique_ptr<ReplyParser> parser_;
  std::deque<Waiting> waiting_;
  std::string text_;  // What has come of the waiting tokens' text.
  size_t text_end_ = 0;
  bool has_calls_ = false;
};

}  // namespace kvrelay
