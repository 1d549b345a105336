#include "decode_service/openai/replies.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <ctime>

#include "common/base/status.h"
#include "common/text/utf8.h"

namespace kvrelay::openai {
namespace {

// Part of a character is spelled as OpenAI spells it.
std::string Spelling(const std::string& bytes) {
  if (!FindInvalidUtf8(bytes)) return bytes;
  std::string text = "bytes:";
  for (const unsigned char byte : bytes) absl::StrAppendFormat(&text, "\\x%02x", byte);
  return text;
}

OrderedJson ChatEntry(const TokenLogprob& entry, const Tokenizer& tokenizer) {
  const std::string bytes = tokenizer.BytesOf(entry.token);
  return {{"token", Spelling(bytes)},
          {"logprob", entry.logprob},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

OrderedJson HeadOf(const Completion& completion, const std::string& model) {
  const char* chat_object = completion.streams ? "chat.completion.chunk" : "chat.completion";
  return {{"id", Cat(completion.is_chat ? "chatcmpl-" : "cmpl-", completion.prompts.front().id)},
          {"object", completion.is_chat ? chat_object : "text_completion"},
          {"created", std::time(nullptr)},
          {"model", model}};
}

}  // namespace

Replies::Replies(const Completion& completion, const Tokenizer& tokenizer, const std::string& model)
    : completion_(completion),
      tokenizer_(tokenizer),
      head_(HeadOf(completion, model)),
      usages_(completion.prompts.size()) {}

std::vector<OrderedJson> Replies::Add(int prompt, const GenerationUpdate& update) {
  const int first = prompt * completion_.num_choices;
  usages_[prompt] = update.usage;
  timing_ = update.timing;
  if (!choices_.contains(first)) Start(prompt, update);
  std::vector<OrderedJson> chunks;
  const auto send = [&](int index) {
    if (!completion_.streams) return;
    OrderedJson& chunk =
        chunks.emplace_back(Envelope(OrderedJson::array({Take(index, choices_.at(index))})));
    if (completion_.streams_usage)
      chunk["usage"] = completion_.streams_usage_always ? TotalUsage() : OrderedJson();
  };
  for (const ChoiceStep& step : update.steps) {
    Choice& choice = choices_.at(first + step.choice);
    choice.text += step.text;
    choice.finish_reason = step.finish_reason;
    if (step.logprobs)
      AddLogprobs(choice, step.token, choice.detokenizer.Push(step.token), &*step.logprobs);
    send(first + step.choice);
  }
  for (int i = 0; !completion_.prompts[prompt].samples && i < completion_.num_choices; ++i) {
    choices_.at(first + i).finish_reason = FinishReason::kLength;
    send(first + i);
  }
  return chunks;
}

void Replies::Start(int prompt, const GenerationUpdate& update) {
  const GenerationRequest& request = completion_.prompts[prompt];
  const bool echoes = !completion_.echoes.empty();
  Choice choice{Detokenizer(tokenizer_, request.skip_special_tokens, /*continues_text=*/!echoes)};
  if (echoes) choice.text = completion_.echoes[prompt];
  std::string_view rest = choice.text;
  for (size_t i = 0; request.scores_prompt && i < request.prompt.size(); ++i) {
    const Token token = request.prompt[i];
    std::string piece = choice.detokenizer.Push(token);
    // The text has the special tokens that it spelled out, and not those that were added to it.
    if (const std::string own = tokenizer_.BytesOf(token);
        piece.empty() && !FindInvalidUtf8(own) && rest.starts_with(own))
      piece = own;
    rest.remove_prefix(std::min(rest.size(), piece.size()));
    AddLogprobs(choice, token, piece, i == 0 ? nullptr : &update.prompt_logprobs.at(i - 1));
  }
  for (int i = 0; i < completion_.num_choices; ++i)
    choices_.emplace(prompt * completion_.num_choices + i, choice);
}

// `piece` is the text that the token completes. `logprobs` is null for a prompt's first token.
void Replies::AddLogprobs(Choice& choice, Token token, std::string_view piece,
                          const Logprobs* logprobs) const {
  if (completion_.is_chat) {
    OrderedJson entry = ChatEntry(logprobs->sampled, tokenizer_);
    OrderedJson& top = entry["top_logprobs"] = OrderedJson::array();
    for (const TokenLogprob& each : logprobs->top) top.push_back(ChatEntry(each, tokenizer_));
    choice.logprobs["content"].push_back(std::move(entry));
    return;
  }
  const std::string spelling = Spelling(tokenizer_.BytesOf(token));
  OrderedJson top;
  if (logprobs) {
    // Of tokens that are spelled alike, the likeliest stands.
    for (const TokenLogprob& each : logprobs->top)
      top.emplace(Spelling(tokenizer_.BytesOf(each.token)), each.logprob);
    top.emplace(spelling, logprobs->sampled.logprob);
  }
  choice.logprobs["tokens"].push_back(spelling);
  choice.logprobs["token_logprobs"].push_back(logprobs ? OrderedJson(logprobs->sampled.logprob)
                                                       : OrderedJson());
  choice.logprobs["top_logprobs"].push_back(std::move(top));
  choice.logprobs["text_offset"].push_back(choice.num_characters);
  choice.num_characters +=
      std::ranges::count_if(piece, [](char byte) { return (byte & 0xC0) != 0x80; });
}

OrderedJson Replies::Take(int index, Choice& choice) const {
  OrderedJson result = {{"index", index}};
  if (completion_.is_chat) {
    OrderedJson& message = result[completion_.streams ? "delta" : "message"];
    if (std::exchange(choice.is_new, false)) message["role"] = "assistant";
    message["content"] = std::exchange(choice.text, "");
  } else {
    result["text"] = std::exchange(choice.text, "");
  }
  result["logprobs"] = std::exchange(choice.logprobs, nullptr);
  OrderedJson& reason = result["finish_reason"];
  if (choice.finish_reason != FinishReason::kNone)
    reason = choice.finish_reason == FinishReason::kStop ? "stop" : "length";
  return result;
}

OrderedJson Replies::Envelope(OrderedJson choices) const {
  OrderedJson envelope = head_;
  envelope["choices"] = std::move(choices);
  return envelope;
}

OrderedJson Replies::TotalUsage() const {
  int64_t num_prompt = 0, num_completion = 0, num_cached = 0;
  for (const Usage& usage : usages_) {
    num_prompt += usage.num_prompt_tokens;
    num_completion += usage.num_completion_tokens;
    num_cached += usage.num_cached_tokens;
  }
  return {{"prompt_tokens", num_prompt},
          {"completion_tokens", num_completion},
          {"total_tokens", num_prompt + num_completion},
          {"prompt_tokens_details", {{"cached_tokens", num_cached}}}};
}

OrderedJson Replies::Finish() {
  OrderedJson choices = OrderedJson::array();
  for (auto& [index, choice] : choices_) {
    if (!completion_.streams) choices.push_back(Take(index, choice));
  }
  OrderedJson answer = Envelope(std::move(choices));
  answer["usage"] = TotalUsage();
  if (usages_.size() > 1) return answer;
  const Usage& usage = usages_.front();
  answer["kvrelay"] = {{"seed", completion_.prompts.front().sampling.seed},
                       {"remote_tokens", usage.num_remote_tokens},
                       {"kv_bytes_received", usage.kv_bytes_received},
                       {"fallback", ToValidUtf8(usage.fallback)},
                       {"queue_ms", ToMillis(timing_.queue)},
                       {"prefill_ms", ToMillis(timing_.prefill)},
                       {"transfer_ms", ToMillis(timing_.transfer)}};
  return answer;
}

}  // namespace kvrelay::openai
