#include "decode_service/http/requests.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "common/base/status.h"
#include "common/engine/validate.h"
#include "decode_service/grpc/generation_proto.h"
#include "decode_service/http/messages.h"

namespace kvrelay::openai {
namespace {

constexpr int kDefaultCompletionTokens = 16;
constexpr int kMaxChoicesInAll = 1024;
constexpr double kMaxEchoedEntries = 2 << 20;

constexpr char kUnconstrained[] = "the output cannot be constrained";

// A field of OpenAI's, vLLM's, SGLang's or llama.cpp's API that asks for what we cannot do.
struct Unsupported {
  const char* name;
  const char* why;
};

// These ask for nothing when they are off. An empty object is not: as a schema, it asks for JSON.
constexpr Unsupported kUnsupported[] = {
    {"functions", "no function calls are parsed from the output"},
    {"audio", "only text is generated"},
    {"web_search_options", "the worker searches nothing"},
    {"moderation", "the worker has no moderation model"},
    {"suffix", "text can only be continued"},
    {"guided_json", kUnconstrained},
    {"guided_regex", kUnconstrained},
    {"guided_choice", kUnconstrained},
    {"guided_grammar", kUnconstrained},
    {"structural_tag", kUnconstrained},
    {"json_schema", kUnconstrained},
    {"grammar", kUnconstrained},
    {"regex", kUnconstrained},
    {"ebnf", kUnconstrained},
    {"max_new_tokens", "use max_tokens"},
    {"stop_regex", "use stop"},
    {"no_stop_trim", "a stop string is always cut from the text"},
    {"lora_path", "no adapters are loaded"},
    {"allowed_token_ids", "use logit_bias"},
    {"bad_words", "use logit_bias"},
    {"logits_processors", "use logit_bias"},
    {"use_beam_search", "choices are sampled"},
    {"truncate_prompt_tokens", "shorten the prompt before you send it"},
    {"prompt_embeds", "send embeddings over gRPC"},
    {"prompt_logprobs", "use echo and logprobs on /v1/completions"},
    {"include_stop_str_in_output", "a stop string is always cut from the text"},
    {"return_token_ids", "the gRPC API returns token ids"},
    {"return_tokens_as_token_ids", "the gRPC API returns token ids"},
    {"chat_template", "the model's own template is used"},
    {"continue_final_message", "render the chat with /tokenize, and continue those tokens"}};

// For an object of options, which some clients send with every member present and unset.
bool HasOnlyOffMembers(const OrderedJson& value) {
  return value.is_object() && std::all_of(value.begin(), value.end(), IsOff);
}

GivenSettings ReadGivenSettings(Fields& fields) {
  GivenSettings given{.temperature = fields.Number("temperature"),
                      .top_p = fields.Number("top_p"),
                      .top_k = fields.Integer("top_k"),
                      .min_p = fields.Number("min_p"),
                      .repetition_penalty = fields.Number("repetition_penalty"),
                      .min_tokens = fields.Integer("min_tokens"),
                      .max_tokens = fields.Integer("max_tokens")};
  if (given.top_p == 0.0f) given.top_p = kLeastTopP;
  if (const std::optional<int> limit = fields.Integer("max_completion_tokens")) {
    if (*limit < 1) fields.Fail("max_completion_tokens", "must be at least 1");
    given.max_tokens = limit;
  }
  return given;
}

void ReadSampling(Fields& fields, SamplingParams& params) {
  params.presence_penalty = fields.Number("presence_penalty").value_or(0);
  params.frequency_penalty = fields.Number("frequency_penalty").value_or(0);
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
  params.ignore_eos = fields.Bool("ignore_eos").value_or(false);
  params.tokens = fields.Tokens("stop_token_ids");
  const OrderedJson* stop = fields.Take("stop");
  if (!stop) return;
  std::vector<std::string> strings;
  // A single value iterates over itself.
  for (const OrderedJson& text : *stop) {
    if (stop->is_object() || !text.is_string())
      return fields.Fail("stop", "must be a string or a list of strings");
    if (!IsOff(text)) strings.push_back(text.get<std::string>());
  }
  params.strings = std::move(strings);
}

Completion ReadShared(Fields& fields, const GenerationDefaults& defaults,
                      GenerationRequest& request) {
  RefuseUnsupported(fields);
  ReadSampling(fields, request.sampling);
  ReadStops(fields, request.stop);
  const auto own_stops = request.stop.strings;
  defaults.Apply(ReadGivenSettings(fields), request);
  if (fields.Take("stop")) request.stop.strings = own_stops;  // Even an empty list wins.
  request.skip_special_tokens = fields.Bool("skip_special_tokens").value_or(true);
  Completion completion{.streams = fields.Bool("stream").value_or(false),
                        .num_choices = request.num_choices = fields.Integer("n").value_or(1)};
  if (const OrderedJson* object = fields.Take("stream_options")) {
    Fields options(*object, "stream_options.", &fields);
    completion.streams_usage = options.Bool("include_usage").value_or(false);
    completion.streams_usage_always =
        options.Bool("continuous_usage_stats").value_or(false) && completion.streams_usage;
    options.Ignore({"include_obfuscation"});
    fields.Update(options.Finish());
  }
  if (fields.Integer("best_of") > completion.num_choices) {
    fields.Fail("best_of", "is not supported above n: every choice is returned");
  }
  // None of these changes the answer.
  fields.Ignore({"user", "metadata", "safety_identifier", "service_tier", "store", "prediction",
                 "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"});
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
  if (prompt.is_string()) {
    return encoder.EncodeText(prompt.get_ref<const std::string&>(), add_special_tokens,
                              PromptLength::kWithinContext);
  }
  if (std::optional<std::vector<Token>> tokens = AsTokens(prompt)) return *std::move(tokens);
  return InvalidArgument("prompt must be a string or a list of token ids, or a list of either");
}

}  // namespace

void RefuseUnsupported(Fields& fields) {
  for (const auto& [name, why] : kUnsupported) {
    if (fields.TakeUnlessOff(name)) fields.Fail(name, Cat("is not supported: ", why));
  }
  if (const OrderedJson* call = fields.TakeUnlessOff("function_call");
      call && *call != "none" && *call != "auto") {
    fields.Fail("function_call", "is not supported: no function calls are parsed from the output");
  }
  if (const OrderedJson* format = fields.TakeUnlessOff("response_format")) {
    Fields members(*format, "response_format.", &fields);
    if (!members.Take("type") && !HasOnlyOffMembers(*format)) members.Fail("type", "is missing");
    members.Only("type", "text", kUnconstrained);
    fields.Update(members.Finish());
  }
  if (const OrderedJson* kinds = fields.TakeUnlessOff("modalities"); kinds && !kinds->empty()) {
    fields.Only("modalities", OrderedJson::array({"text"}), "only text is generated");
  }
  if (const OrderedJson* options = fields.TakeUnlessOff("structured_outputs");
      options && !HasOnlyOffMembers(*options)) {
    fields.Fail("structured_outputs", Cat("is not supported: ", kUnconstrained));
  }
  fields.Only("n_predict", -1, "use max_tokens");
  fields.Only("dry_multiplier", 0, "use repetition_penalty");
  fields.Only("verbosity", "medium", "ask for the length that you want in the prompt");
  fields.Only("typical_p", 1, "use top_p or min_p");
  fields.Only("mirostat", 0, "use top_p or min_p");
  fields.Only("repeat_penalty", 1, "use repetition_penalty");
}

Completion ReadCompletion(Fields& fields, const PromptEncoder& encoder, GenerationRequest base,
                          const GenerationDefaults& defaults) {
  GenerationDefaults short_defaults = defaults;
  short_defaults.stop.max_tokens = std::min(defaults.stop.max_tokens, kDefaultCompletionTokens);
  Completion completion = ReadShared(fields, short_defaults, base);
  const bool echoes = fields.Bool("echo").value_or(false);
  const bool add_special_tokens = fields.Bool("add_special_tokens").value_or(true);
  if (const OrderedJson* logprobs = fields.Take("logprobs"); logprobs && *logprobs != false) {
    base.num_logprobs = fields.Integer("logprobs");
  }
  fields.Only("top_logprobs", 0, "on this route, logprobs gives that number");
  base.scores_prompt = echoes && base.num_logprobs;
  if (echoes && base.stop.max_tokens == 0 && base.stop.min_tokens == 0 && base.num_choices >= 1 &&
      base.num_choices <= kMaxChoices) {
    // Every choice is then the prompt and no more.
    base.samples = false;
    base.stop.max_tokens = base.num_choices = 1;
  }

  const OrderedJson* given = fields.Take("prompt");
  if (!given) fields.Fail("prompt", "is missing");
  const std::vector<const OrderedJson*> prompts =
      given ? PromptsOf(*given) : std::vector<const OrderedJson*>();
  if (prompts.size() > 1 &&
      std::ssize(prompts) * std::max(1, completion.num_choices) > kMaxChoicesInAll) {
    fields.Fail("prompt",
                Cat("has too many entries: times n, they may come to ", kMaxChoicesInAll));
  }
  // Now, since each prompt gets a copy of the stop tokens.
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

Completion ReadChatCompletion(Fields& fields, const PromptEncoder& encoder, GenerationRequest base,
                              const GenerationDefaults& defaults) {
  Completion completion = ReadShared(fields, defaults, base);
  completion.is_chat = true;
  const std::optional<int> num_top = fields.Integer("top_logprobs");
  if (fields.Bool("logprobs").value_or(false)) base.num_logprobs = num_top.value_or(0);
  if (num_top.value_or(0) != 0 && !base.num_logprobs)
    fields.Fail("top_logprobs", "needs \"logprobs\": true");
  if (num_top > kMaxLogprobs || num_top.value_or(0) < 0)
    fields.Fail("top_logprobs", Cat("must be from 0 to ", kMaxLogprobs));
  fields.Only("echo", false, "only /v1/completions repeats its prompt");
  fields.Only("add_special_tokens", false, "a chat template writes its own");
  const Conversation conversation = ReadConversation(fields);
  if (!fields.Finish().ok()) return completion;
  absl::StatusOr<std::vector<Token>> tokens =
      encoder.EncodeChat(conversation.messages, conversation.options, PromptLength::kWithinContext);
  fields.Update(Annotate(tokens.status(), "messages"));
  if (tokens.ok()) completion.prompts.emplace_back(std::move(base)).prompt = *std::move(tokens);
  return completion;
}

}  // namespace kvrelay::openai
