#include "decode_service/http/openai/writers.h"

#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/server/http_errors.h"
#include "decode_service/http/openai/choice_json.h"

namespace kvrelay::http::openai {
namespace {

// The start of the answer or of a chunk, up to its first choice.
std::string OpeningOf(const Completion& completion) {
  const char* chat_object = completion.format.streams ? "chat.completion.chunk" : "chat.completion";
  const OrderedJson members = {
      {"id", Cat(completion.format.is_chat ? "chatcmpl-" : "cmpl-", completion.id())},
      {"object", completion.format.is_chat ? chat_object : "text_completion"},
      {"created", completion.created},
      {"model", completion.model}};
  std::string text = members.dump();
  text.back() = ',';
  return text + R"("choices":[)";
}

// What the two forms of answer share: the choices and the totals. `Writer` is the interface.
template <typename Writer>
class CompletionWriter : public Writer {
 public:
  explicit CompletionWriter(std::shared_ptr<const Completion> completion)
      : completion_(std::move(completion)),
        opening_(OpeningOf(*completion_)),
        prompts_(completion_->batch.generations.size()) {
    const int num_choices = completion_->batch.num_choices;
    for (int i = 0; i < std::ssize(prompts_) * num_choices; ++i) {
      choices_.emplace_back(*completion_, completion_->encoder->tokenizer(), i,
                            prompts_[i / num_choices].logprobs);
    }
  }

  // A prompt that is only scored gets a step without a token for each choice, which ends it.
  void Note(int prompt, GenerationUpdate& update) final {
    PromptState& record = prompts_[prompt];
    num_prompt_tokens_ += update.usage.num_prompt_tokens - record.usage.num_prompt_tokens;
    num_cached_tokens_ += update.usage.num_cached_tokens - record.usage.num_cached_tokens;
    num_output_tokens_ += update.usage.num_completion_tokens - record.usage.num_completion_tokens;
    record.usage = update.usage;
    if (!update.prompt_logprobs.empty()) record.logprobs = std::move(update.prompt_logprobs);
    timing_ = update.timing;
    if (completion_->batch.generations[prompt].request.generate()) return;
    for (int i = 0; i < completion_->batch.num_choices; ++i) {
      update.steps.push_back({.choice = i, .finish_reason = FinishReason::kLength});
    }
  }

 protected:
  std::string UsageJson() const {
    return Cat(R"({"prompt_tokens":)", num_prompt_tokens_, R"(,"completion_tokens":)",
               num_output_tokens_, R"(,"total_tokens":)", num_prompt_tokens_ + num_output_tokens_,
               R"(,"prompt_tokens_details":{"cached_tokens":)", num_cached_tokens_, "}}");
  }

  // What follows the last choice of the answer, or of a stream's chunk of usage.
  std::string Closing() const {
    if (prompts_.size() > 1) return Cat(R"(],"usage":)", UsageJson(), "}");
    const Usage& usage = prompts_.front().usage;
    const OrderedJson ours = {{"seed", completion_->batch.generations.front().seed},
                              {"remote_tokens", usage.num_remote_tokens},
                              {"kv_bytes_received", usage.kv_bytes_received},
                              {"fallback", ToValidUtf8(usage.fallback)},
                              {"accepted_draft_tokens", usage.num_accepted_draft_tokens},
                              {"queue_ms", ToMillis(timing_.queue)},
                              {"prefill_ms", ToMillis(timing_.prefill)},
                              {"transfer_ms", ToMillis(timing_.transfer)}};
    return Cat(R"(],"usage":)", UsageJson(), R"(,"kvrelay":)", ours.dump(), "}");
  }

  const Completion& completion() const { return *completion_; }
  const std::string& opening() const { return opening_; }
  std::deque<ChoiceJson>& choices() { return choices_; }
  int IndexOf(int prompt, int choice) const {
    return prompt * completion_->batch.num_choices + choice;
  }

 private:
  struct PromptState {
    Usage usage;
    std::vector<Logprobs> logprobs;
  };

  const std::shared_ptr<const Completion> completion_;
  const std::string opening_;
  std::vector<PromptState> prompts_;
  std::deque<ChoiceJson> choices_;
  int64_t num_prompt_tokens_ = 0;
  int64_t num_cached_tokens_ = 0;
  int64_t num_output_tokens_ = 0;
  Timing timing_;  // Of the last update.
};

class AnswerWriter final : public CompletionWriter<BodyWriter> {
 public:
  using CompletionWriter::CompletionWriter;

  void Add(int prompt, const ChoiceStep& step) override {
    outputs_[IndexOf(prompt, step.choice)].Add(step);
  }

  bool WritePart(LazyText& json) override {
    json.Append(num_written_ == 0 ? opening() : ",");
    choices()[num_written_].Write(std::move(outputs_[num_written_]), json);
    if (++num_written_ < outputs_.size()) return true;
    json.Append(Closing());
    return false;
  }

 private:
  std::vector<ChoiceOutput> outputs_ = std::vector<ChoiceOutput>(choices().size());
  size_t num_written_ = 0;
};

class ChunkWriter final : public CompletionWriter<EventWriter> {
 public:
  using CompletionWriter::CompletionWriter;

  // OpenAI's packages count the logprobs of a choice's first chunk twice. So a chat with logprobs
  // opens each choice with a chunk that has only the role, as OpenAI's server does.
  void OpenChoice(int prompt, int choice, Events& events) override {
    const GenerateTask* task = completion().batch.generations[prompt].request.generate();
    if (completion().format.is_chat && task->num_logprobs) {
      WriteChunk(IndexOf(prompt, choice), {}, events);
    }
  }

  void Write(int prompt, const ChoiceStep& step, Events& events) override {
    ChoiceOutput output;
    output.Add(step);
    WriteChunk(IndexOf(prompt, step.choice), std::move(output), events);
  }

  void End(Events& events) override {
    if (completion().format.streams_usage) events.Add("", Cat(opening(), Closing()));
    events.Add("", "[DONE]");
  }

  void Fail(const HttpFailure& failure, Events& events) override {
    events.Add("", OpenAiError(failure));
  }

 private:
  void WriteChunk(int index, ChoiceOutput output, Events& events) {
    LazyText& json = events.Start("");
    json.Append(opening());
    choices()[index].Write(std::move(output), json);
    json.Append("]");
    if (completion().format.streams_usage) {
      json.Append(
          Cat(R"(,"usage":)", completion().format.streams_usage_always ? UsageJson() : "null"));
    }
    json.Append("}");
  }
};

}  // namespace

std::unique_ptr<BodyWriter> MakeAnswerWriter(std::shared_ptr<const Completion> completion) {
  return std::make_unique<AnswerWriter>(std::move(completion));
}

std::unique_ptr<EventWriter> MakeChunkWriter(std::shared_ptr<const Completion> completion) {
  return std::make_unique<ChunkWriter>(std::move(completion));
}

}  // namespace kvrelay::http::openai
