#pragma once

#include <map>

#include "common/text/detokenizer.h"
#include "decode_service/openai/requests.h"

namespace kvrelay::openai {

// Turns the updates of a completion's generations into its answer. Not thread-safe.
class Replies {
 public:
  // `completion` and `tokenizer` must outlive it.
  Replies(const Completion& completion, const Tokenizer& tokenizer, const std::string& model);

  // Returns the chunks for an update of the prompt with this index. A completion that does not
  // stream gets none.
  std::vector<OrderedJson> Add(int prompt, const GenerationUpdate& update);

  // When every generation has ended well: the whole answer, or a stream's chunk of usage.
  OrderedJson Finish();

 private:
  // What a choice has that has not been sent.
  struct Choice {
    Detokenizer detokenizer;
    int64_t num_characters = 0;  // of its tokens so far
    bool is_new = true;
    std::string text;
    OrderedJson logprobs;
    FinishReason finish_reason = FinishReason::kNone;
  };

  void Start(int prompt, const GenerationUpdate& update);
  void AddLogprobs(Choice& choice, Token token, std::string_view piece,
                   const Logprobs* logprobs) const;
  OrderedJson Take(int index, Choice& choice) const;
  OrderedJson Envelope(OrderedJson choices) const;
  OrderedJson TotalUsage() const;

  const Completion& completion_;
  const Tokenizer& tokenizer_;
  const OrderedJson head_;
  std::map<int, Choice> choices_;
  std::vector<Usage> usages_;  // of each prompt
  Timing timing_;              // of the last update
};

}  // namespace kvrelay::openai
