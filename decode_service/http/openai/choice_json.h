// One element of a reply's `choices`, as JSON.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/text/detokenizer.h"
#include "decode_service/http/lazy_text.h"
#include "decode_service/http/openai/reply_format.h"

namespace kvrelay::http::openai {

// Some output of a choice. Its logprobs take an eighth of the bytes that they will as JSON.
struct ChoiceOutput {
  std::string text;
  std::string reasoning;
  // One for each call, because OpenAI's packages do not join two pieces within one chunk.
  std::vector<ToolCallDelta> calls;
  // A row for each token: its own logprob, and then those of the `num_top` likeliest tokens.
  std::vector<TokenLogprob> logprobs;
  size_t num_top = 0;
  FinishReason finish_reason = FinishReason::kNone;

  void Add(const ChoiceStep& step);
  size_t num_rows() const { return logprobs.size() / (1 + num_top); }
};

// Writes one choice, whole or chunk by chunk. Not thread-safe.
class ChoiceJson {
 public:
  // `prompt_logprobs` are those of the choice's prompt, if it is scored. All arguments must outlive
  // this object, and it must outlive the text that it writes.
  ChoiceJson(const Completion& completion, const Tokenizer& tokenizer, int index,
             const std::vector<Logprobs>& prompt_logprobs);

  // Appends the choice's next `output` to `json`, which must be read before the next call. The
  // first write carries the role, or the echoed prompt.
  void Write(ChoiceOutput output, LazyText& json);

 private:
  struct Row {
    TokenLogprob sampled;
    std::span<const TokenLogprob> top;
    bool is_scored = true;  // A prompt's first token has no logprob.
  };

  // Rows count the echoed tokens first, and then those of `output_`.
  Row RowAt(size_t index) const;
  // The `message` of a whole chat, or the `delta` of a chunk.
  void WriteMessage(bool is_first, LazyText& json) const;
  void WriteChatLogprobs(LazyText& json);
  void WriteTextLogprobs(LazyText& json);
  // Returns the row's offset in the text, in characters. Must see every row, in order.
  int64_t NextOffset(size_t index);

  const Completion& completion_;
  const Tokenizer& tokenizer_;
  const int index_;
  const std::vector<Token>& prompt_;
  const std::vector<Logprobs>& prompt_logprobs_;

  bool is_new_ = true;
  ChoiceOutput output_;    // The one that is being written.
  size_t num_echoed_ = 0;  // The prompt's tokens that are listed before it.

  Detokenizer detokenizer_;
  std::string_view unlisted_echo_;  // The echoed text that no row has accounted for yet.
  int64_t num_characters_ = 0;
};

}  // namespace kvrelay::http::openai
