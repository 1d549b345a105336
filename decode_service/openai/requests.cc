#include "decode_service/openai/requests.h"

#include <absl/strings/numbers.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/engine/validate.h"
#include "decode_service/generation_proto.h"
#include "decode_service/openai/messages.h"

namespace kvrelay::openai {
namespace {

constexpr int kDefaultCompletionTokens = 16;
constexpr int kMaxChoicesInAll = 1024;
constexpr double kMaxEchoedEntries = 2 << 20;

void ReadSampling(Fields& fields, SamplingParams& params) {
  for (const auto& [name, target] : {std::pair{"temperature", &params.temperature},
                                     {"top_p", &params.top_p},
                                     {"min_p", &params.min_p},
                                     {"repetition_penalty", &params.repetition_penalty},
                                     {"presence_penalty", &params.presence_penalty},
                                     {"frequency_penalty", &params.frequency_penalty}}) {
    *target = fields.Number(name).value_or(*target);
  }
  params.top_k = fields.Integer("top_k").value_or(params.top_k);
  const OrderedJson* seed = fields.Take("seed");
  if (seed && !seed->is_number_integer())
    fields.Fail("seed", "must be a whole number of at most 64 bits");
  params.seed = seed && seed->is_number_integer() ? seed->get<uint64_t>() : RandomSeed();

  const OrderedJson* biases = fields.Take("logit_bias");
  if (!biases) return;
  for (const auto& [key, bias] : biases->items()) {
    Token token = 0;
    if (!biases->is_object() || !absl::SimpleAtoi(key, &token) || !bias.is_number()) {
      return fields.Fail("logit_bias", "must map token ids to numbers");
    }
    params.logit_bias.emplace_back(token, bias.get<float>());
  }
}

void ReadStops(Fields& fields, StopParams& params) {
  params.min_tokens = fields.Integer("min_tokens").value_or(0);
  params.ignore_eos = fields.Bool("ignore_eos").value_or(false);
  params.tokens = fields.Tokens("stop_token_ids");
  const OrderedJson* stop = fields.Take("stop");
  if (!stop) return;
  // A single value iterates over itself.
  for (const OrderedJson& text : *stop) {
    if (stop->is_object() || !text.is_string())
      return fields.Fail("stop", "must be a string or a list of strings");
    params.strings.push_back(text.get<std::string>());
  }
}

Completion ReadShared(Fields& fields, GenerationRequest& request) {
  ReadSampling(fields, request.sampling);
  ReadStops(fields, request.stop);
  request.skip_special_tokens = fields.Bool("skip_special_tokens").value_or(true);
  Completion completion{.streams = fields.Bool("stream").value_or(false),
                        .num_choices = request.num_choices = fields.Integer("n").value_or(1)};
  if (const OrderedJson* object = fields.Take("stream_options")) {
    Fields options(*object, "stream_options.");
    completion.streams_usage = options.Bool("include_usage").value_or(false);
    completion.streams_usage_always =
        options.Bool("continuous_usage_stats").value_or(false) && completion.streams_usage;
    options.Ignore({"include_obfuscation"});
    fields.Update(options.Finish());
  }
  fields.Only("response_format", {{"type", "text"}}, "the output cannot be constrained");
  fields.Ignore({"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"});
  return completion;
}

// A text or a list of ids, or a list of either.
std::vector<const OrderedJson*> PromptsOf(const OrderedJson& prompt) {
  if (!prompt.is_array() || prompt.empty() || prompt.front().is_number()) return {&prompt};
  std::vector<const OrderedJson*> prompts;
  for (const OrderedJson& each : prompt) prompts.push_back(&each);
  return prompts;
}

absl::StatusOr<std::vector<Token>> TokensOf(const OrderedJson& prompt, const PromptEncoder& encoder,
                                            bool add_special_tokens) {
  if (prompt.is_string())
    return encoder.EncodeText(prompt.get_ref<const std::string&>(), add_special_tokens);
  if (std::optional<std::vector<Token>> tokens = AsTokens(prompt)) return *std::move(tokens);
  return InvalidArgument("prompt must be a string or a list of token ids, or a list of either");
}

}  // namespace

Completion ReadCompletion(Fields& fields, const PromptEncoder& encoder, GenerationRequest base) {
  Completion completion = ReadShared(fields, base);
  const bool echoes = fields.Bool("echo").value_or(false);
  const bool add_special_tokens = fields.Bool("add_special_tokens").value_or(true);
  base.stop.max_tokens = fields.Integer("max_tokens")
                             .value_or(std::max(kDefaultCompletionTokens, base.stop.min_tokens));
  base.num_logprobs = fields.Integer("logprobs");
  base.scores_prompt = echoes && base.num_logprobs;
  if (echoes && base.stop.max_tokens == 0 && base.stop.min_tokens == 0 && base.num_choices >= 1 &&
      base.num_choices <= kMaxChoices) {
    // Every choice is then the prompt and no more.
    base.samples = false;
    base.stop.max_tokens = base.num_choices = 1;
  }
  fields.Only("best_of", completion.num_choices, "every choice is returned");
  fields.Only("suffix", "", "text can only be continued");

  const OrderedJson* given = fields.Take("prompt");
  if (!given) fields.Fail("prompt", "is missing");
  const std::vector<const OrderedJson*> prompts =
      given ? PromptsOf(*given) : std::vector<const OrderedJson*>();
  if (prompts.size() > 1 &&
      std::ssize(prompts) * std::max(1, completion.num_choices) > kMaxChoicesInAll) {
    fields.Fail("prompt",
                Cat("has too many entries: times n, they may come to ", kMaxChoicesInAll));
  }
  // Now, since each prompt gets a copy of them.
  fields.Update(ValidateStopSizes(base.stop));
  if (!fields.Finish().ok()) return completion;
  double num_echoed = 0;
  for (const OrderedJson* prompt : prompts) {
    absl::StatusOr<std::vector<Token>> tokens = TokensOf(*prompt, encoder, add_special_tokens);
    fields.Update(tokens.status());
    if (!tokens.ok()) break;
    if (!fields.Take("seed")) base.sampling.seed = RandomSeed();
    if (echoes) {
      num_echoed += static_cast<double>(tokens->size()) * completion.num_choices *
                    (1 + std::clamp(base.num_logprobs.value_or(0), 0, kMaxLogprobs));
      completion.echoes.push_back(
          prompt->is_string() ? prompt->get<std::string>()
                              : encoder.tokenizer().Decode(*tokens, base.skip_special_tokens));
    }
    completion.prompts.emplace_back(base).prompt = *std::move(tokens);
  }
  if (num_echoed > kMaxEchoedEntries) {
    fields.Fail("echo",
                Cat("would be too large: prompt tokens times n times (logprobs + 1) may come to ",
                    static_cast<int>(kMaxEchoedEntries)));
  }
  return completion;
}

Completion ReadChatCompletion(Fields& fields, const PromptEncoder& encoder,
                              GenerationRequest base) {
  Completion completion = ReadShared(fields, base);
  completion.is_chat = true;
  const std::optional<int> older_limit = fields.Integer("max_tokens");
  const std::optional<int> limit = fields.Integer("max_completion_tokens");
  if (limit && *limit < 1) fields.Fail("max_completion_tokens", "must be at least 1");
  base.stop.max_tokens = limit.value_or(older_limit.value_or(base.stop.max_tokens));
  const std::optional<int> num_top = fields.Integer("top_logprobs");
  if (fields.Bool("logprobs").value_or(false)) base.num_logprobs = num_top.value_or(0);
  if (num_top.value_or(0) != 0 && !base.num_logprobs)
    fields.Fail("top_logprobs", "needs \"logprobs\": true");
  if (num_top > kMaxLogprobs || num_top.value_or(0) < 0)
    fields.Fail("top_logprobs", Cat("must be from 0 to ", kMaxLogprobs));
  fields.Only("store", false, "nothing is stored");
  fields.Only("modalities", OrderedJson::array({"text"}), "only text is generated");
  const Conversation conversation = ReadConversation(fields);
  if (!fields.Finish().ok()) return completion;
  absl::StatusOr<std::vector<Token>> tokens =
      encoder.EncodeChat(conversation.messages, conversation.options);
  fields.Update(Annotate(tokens.status(), "messages"));
  if (tokens.ok()) completion.prompts.emplace_back(std::move(base)).prompt = *std::move(tokens);
  return completion;
}

}  // namespace kvrelay::openai
