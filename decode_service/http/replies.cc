#include "decode_service/http/replies.h"

#include <cstdint>
#include <ctime>
#include <deque>
#include <utility>
#include <vector>

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/base/utf8.h"
#include "decode_service/http/choice_json.h"
#include "decode_service/http/lazy_text.h"
#include "decode_service/serving/reply_limits.h"

namespace kvrelay::openai {
namespace {

// The start of the answer or of a chunk, up to its first choice.
std::string OpeningOf(const Completion& completion) {
  const char* chat_object = completion.format.streams ? "chat.completion.chunk" : "chat.completion";
  const OrderedJson members = {
      {"id", Cat(completion.format.is_chat ? "chatcmpl-" : "cmpl-", completion.id())},
      {"object", completion.format.is_chat ? chat_object : "text_completion"},
      {"created", std::time(nullptr)},
      {"model", completion.model}};
  std::string text = members.dump();
  text.back() = ',';
  return text + R"("choices":[)";
}

// What the two forms of answer share: the choices, the totals, and the text that is next.
class JsonReplies : public Replies {
 public:
  JsonReplies(const Completion& completion, const Tokenizer& tokenizer)
      : completion_(completion),
        opening_(OpeningOf(completion)),
        prompts_(completion.batch.generations.size()) {
    for (int i = 0; i < std::ssize(prompts_) * completion.batch.num_choices; ++i) {
      choices_.emplace_back(completion, tokenizer, i,
                            prompts_[i / completion.batch.num_choices].logprobs);
    }
  }

  std::string Read(size_t size_bytes) final {
    std::string text;
    while (text.size() < size_bytes && (!json_.empty() || (!has_ended_ && WriteMore()))) {
      json_.MoveTo(text, size_bytes);
    }
    return text;
  }

  bool is_complete() const final { return has_ended_ && json_.empty(); }

 protected:
  // Appends the next part of the body to json(), which is empty. Returns false if there is none
  // yet.
  virtual bool WriteMore() = 0;
  void EndBody() { has_ended_ = true; }

  // Takes all of an update but its steps. A prompt that is only scored gets a step without a token
  // for each choice, which ends it.
  void Record(int prompt, GenerationUpdate& update) {
    PromptState& record = prompts_[prompt];
    num_prompt_tokens_ += update.usage.num_prompt_tokens - record.usage.num_prompt_tokens;
    num_cached_tokens_ += update.usage.num_cached_tokens - record.usage.num_cached_tokens;
    num_output_tokens_ += update.usage.num_completion_tokens - record.usage.num_completion_tokens;
    record.usage = update.usage;
    if (!update.prompt_logprobs.empty()) record.logprobs = std::move(update.prompt_logprobs);
    timing_ = update.timing;
    if (update.outcome) ++num_ended_prompts_;
    if (completion_.batch.generations[prompt].request.generate()) return;
    for (int i = 0; i < completion_.batch.num_choices; ++i) {
      update.steps.push_back({.choice = i, .finish_reason = FinishReason::kLength});
    }
  }

  bool have_all_ended() const { return num_ended_prompts_ == prompts_.size(); }

  std::string UsageJson() const {
    return Cat(R"({"prompt_tokens":)", num_prompt_tokens_, R"(,"completion_tokens":)",
               num_output_tokens_, R"(,"total_tokens":)", num_prompt_tokens_ + num_output_tokens_,
               R"(,"prompt_tokens_details":{"cached_tokens":)", num_cached_tokens_, "}}");
  }

  // What follows the last choice of the answer, or of a stream's chunk of usage.
  std::string Closing() const {
    if (prompts_.size() > 1) return Cat(R"(],"usage":)", UsageJson(), "}");
    const Usage& usage = prompts_.front().usage;
    const OrderedJson ours = {{"seed", completion_.batch.generations.front().seed},
                              {"remote_tokens", usage.num_remote_tokens},
                              {"kv_bytes_received", usage.kv_bytes_received},
                              {"fallback", ToValidUtf8(usage.fallback)},
                              {"accepted_draft_tokens", usage.num_accepted_draft_tokens},
                              {"queue_ms", ToMillis(timing_.queue)},
                              {"prefill_ms", ToMillis(timing_.prefill)},
                              {"transfer_ms", ToMillis(timing_.transfer)}};
    return Cat(R"(],"usage":)", UsageJson(), R"(,"kvrelay":)", ours.dump(), "}");
  }

  const Completion& completion() const { return completion_; }
  const std::string& opening() const { return opening_; }
  std::deque<ChoiceJson>& choices() { return choices_; }
  LazyText& json() { return json_; }

 private:
  struct PromptState {
    Usage usage;
    std::vector<Logprobs> logprobs;
  };

  const Completion& completion_;
  const std::string opening_;
  std::vector<PromptState> prompts_;
  std::deque<ChoiceJson> choices_;
  LazyText json_;
  int64_t num_prompt_tokens_ = 0;
  int64_t num_cached_tokens_ = 0;
  int64_t num_output_tokens_ = 0;
  Timing timing_;  // Of the last update.
  size_t num_ended_prompts_ = 0;
  bool has_ended_ = false;
};

// One JSON object, once every generation has ended.
class WholeReply final : public JsonReplies {
 public:
  using JsonReplies::JsonReplies;

  absl::Status Add(int prompt, GenerationUpdate update) override {
    Record(prompt, update);
    for (const ChoiceStep& step : update.steps) {
      outputs_[prompt * completion().batch.num_choices + step.choice].Add(step);
      num_entries_ += EntriesOf(step);
    }
    return ValidateReplySize(num_entries_);
  }

 private:
  bool WriteMore() override {
    // The update that passes the limit may be the last one. The answer is then only the error.
    if (!have_all_ended() || num_entries_ > kMaxReplyEntries) return false;
    json().Append(num_written_ == 0 ? opening() : ",");
    choices()[num_written_].Write(std::move(outputs_[num_written_]), json());
    if (++num_written_ == outputs_.size()) {
      json().Append(Closing());
      EndBody();
    }
    return true;
  }

  std::vector<ChoiceOutput> outputs_ = std::vector<ChoiceOutput>(choices().size());
  int64_t num_entries_ = 0;
  size_t num_written_ = 0;
};

// An event for each token.
class StreamedReply final : public JsonReplies {
 public:
  using JsonReplies::JsonReplies;

  absl::Status Add(int prompt, GenerationUpdate update) override {
    if (backlog_bytes_ > kMaxUnreadBytes) return ReaderTooSlow();
    size_t size_bytes = sizeof(Unread);
    for (const ChoiceStep& step : update.steps) {
      size_bytes += sizeof(step) + step.text.size();
      if (step.logprobs) size_bytes += sizeof(TokenLogprob) * step.logprobs->top.size();
    }
    backlog_.push_back({prompt, std::move(update), size_bytes});
    backlog_bytes_ += size_bytes;
    return absl::OkStatus();
  }

 private:
  struct Unread {
    int prompt;
    GenerationUpdate update;
    size_t size_bytes;
  };

  bool WriteMore() override {
    while (num_written_ == steps_.size()) {
      if (backlog_.empty()) return WriteEnd();
      Unread& next = backlog_.front();
      Record(next.prompt, next.update);
      first_choice_ = next.prompt * completion().batch.num_choices;
      steps_ = std::move(next.update.steps);
      num_written_ = 0;
      backlog_bytes_ -= next.size_bytes;
      backlog_.pop_front();
    }
    const ChoiceStep& step = steps_[num_written_];
    ChoiceJson& choice = choices()[first_choice_ + step.choice];
    // OpenAI's packages count the logprobs of a choice's first chunk twice. So a chat with logprobs
    // opens each choice with a chunk that has only the role, as OpenAI's server does.
    const bool only_opens = choice.is_new() && completion().format.is_chat && step.logprobs;
    ChoiceOutput output;
    if (!only_opens) output.Add(steps_[num_written_++]);
    json().Append(Cat("data: ", opening()));
    choice.Write(std::move(output), json());
    json().Append("]");
    if (completion().format.streams_usage) {
      json().Append(
          Cat(R"(,"usage":)", completion().format.streams_usage_always ? UsageJson() : "null"));
    }
    json().Append("}\n\n");
    return true;
  }

  bool WriteEnd() {
    if (!have_all_ended()) return false;
    if (completion().format.streams_usage)
      json().Append(Cat("data: ", opening(), Closing(), "\n\n"));
    json().Append("data: [DONE]\n\n");
    EndBody();
    return true;
  }

  std::deque<Unread> backlog_;
  size_t backlog_bytes_ = 0;
  // The update that is being written.
  std::vector<ChoiceStep> steps_;
  int first_choice_ = 0;
  size_t num_written_ = 0;
};

}  // namespace

std::unique_ptr<Replies> Replies::Create(const Completion& completion, const Tokenizer& tokenizer) {
  if (completion.format.streams) return std::make_unique<StreamedReply>(completion, tokenizer);
  return std::make_unique<WholeReply>(completion, tokenizer);
}

}  // namespace kvrelay::openai
