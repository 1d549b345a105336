#include "decode_service/http/openai/choice_json.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <utility>

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay::http::openai {
namespace {

template <typename Value>
std::string Dump(Value value) {
  return OrderedJson(std::move(value)).dump();
}

// Part of a character is spelled as OpenAI spells it.
std::string Spelling(const std::string& bytes) {
  if (!FindInvalidUtf8(bytes)) return bytes;
  std::string text = "bytes:";
  for (const unsigned char byte : bytes) absl::StrAppendFormat(&text, "\\x%02x", byte);
  return text;
}

// Appends the members of a chat's entry, without the braces around them.
void AppendChatMembers(const TokenLogprob& entry, const Tokenizer& tokenizer, std::string& text) {
  const std::string bytes = tokenizer.BytesOf(entry.token);
  absl::StrAppend(&text, R"("token":)", Dump(Spelling(bytes)), R"(,"logprob":)",
                  Dump(entry.logprob), R"(,"bytes":[)");
  for (size_t i = 0; i < bytes.size(); ++i) {
    absl::StrAppend(&text, i == 0 ? "" : ",", int{static_cast<unsigned char>(bytes[i])});
  }
  text += ']';
}

const char* JsonOf(FinishReason reason) {
  if (reason == FinishReason::kNone) return "null";
  if (reason == FinishReason::kToolCalls) return R"("tool_calls")";
  return reason == FinishReason::kStop ? R"("stop")" : R"("length")";
}

// Only the first piece of a call has its id, its type and its name.
std::string CallJson(const ToolCallDelta& piece, bool streams) {
  OrderedJson call;
  if (streams) call["index"] = piece.index;
  if (!piece.id.empty()) {
    call["id"] = piece.id;
    call["type"] = "function";
    call["function"]["name"] = piece.name;
  }
  call["function"]["arguments"] = piece.arguments;
  return call.dump();
}

const Generation& GenerationOf(const Completion& completion, int choice_index) {
  return completion.batch.generations[choice_index / completion.batch.num_choices];
}

}  // namespace

void ChoiceOutput::Add(const ChoiceStep& step) {
  text += step.text;
  reasoning += step.reasoning;
  for (const ToolCallDelta& piece : step.tool_calls) {
    if (calls.empty() || calls.back().index != piece.index) {
      calls.push_back(piece);
    } else {
      calls.back().arguments += piece.arguments;
    }
  }
  finish_reason = step.finish_reason;
  if (!step.logprobs) return;
  num_top = step.logprobs->top.size();
  logprobs.push_back(step.logprobs->sampled);
  logprobs.insert(logprobs.end(), step.logprobs->top.begin(), step.logprobs->top.end());
}

ChoiceJson::ChoiceJson(const Completion& completion, const Tokenizer& tokenizer, int index,
                       const std::vector<Logprobs>& prompt_logprobs)
    : completion_(completion),
      tokenizer_(tokenizer),
      index_(index),
      prompt_(GenerationOf(completion, index).request.input.tokens),
      prompt_logprobs_(prompt_logprobs),
      detokenizer_(tokenizer, GenerationOf(completion, index).skip_special_tokens,
                   /*continues_text=*/completion.batch.echoes.empty()) {
  const CompletionBatch& batch = completion.batch;
  if (!batch.echoes.empty()) unlisted_echo_ = batch.echoes[index / batch.num_choices];
}

void ChoiceJson::Write(ChoiceOutput output, LazyText& json) {
  output_ = std::move(output);
  const bool is_first = std::exchange(is_new_, false);
  num_echoed_ = is_first && completion_.batch.scores_prompts ? prompt_.size() : 0;
  json.Append(Cat(R"({"index":)", index_, ","));
  if (completion_.format.is_chat) {
    WriteMessage(is_first, json);
  } else {
    json.Append(Cat(R"("text":)", Dump(Cat(is_first ? unlisted_echo_ : "", output_.text))));
  }
  json.Append(R"(,"logprobs":)");
  if (num_echoed_ + output_.num_rows() == 0) {
    json.Append("null");
  } else if (completion_.format.is_chat) {
    WriteChatLogprobs(json);
  } else {
    WriteTextLogprobs(json);
  }
  json.Append(Cat(R"(,"finish_reason":)", JsonOf(output_.finish_reason), "}"));
}

void ChoiceJson::WriteMessage(bool is_first, LazyText& json) const {
  const ReplyFormat& format = completion_.format;
  // Clients take even an empty string for the start of a text, so a stream that may turn out to
  // have only calls sends none.
  const bool is_null =
      output_.text.empty() && (format.streams ? format.may_call : !output_.calls.empty());
  json.Append(Cat(format.streams ? R"("delta":{)" : R"("message":{)",
                  is_first ? R"("role":"assistant",)" : "", R"("content":)",
                  is_null ? "null" : Dump(output_.text)));
  if (format.includes_reasoning && !output_.reasoning.empty()) {
    // Clients differ in which of the two names they read.
    const std::string reasoning = Dump(output_.reasoning);
    json.Append(Cat(R"(,"reasoning":)", reasoning, R"(,"reasoning_content":)", reasoning));
  }
  if (!output_.calls.empty()) {
    json.Append(R"(,"tool_calls":)");
    json.AppendList(output_.calls.size(), [this](size_t index, std::string& text) {
      text += CallJson(output_.calls[index], completion_.format.streams);
    });
  }
  json.Append("}");
}

ChoiceJson::Row ChoiceJson::RowAt(size_t index) const {
  if (index >= num_echoed_) {
    const auto row =
        std::span(output_.logprobs).subspan((index - num_echoed_) * (1 + output_.num_top));
    return {row.front(), row.subspan(1, output_.num_top)};
  }
  if (index == 0) return {.sampled = {prompt_.front(), 0}, .is_scored = false};
  const Logprobs& logprobs = prompt_logprobs_.at(index - 1);
  return {logprobs.sampled, logprobs.top};
}

void ChoiceJson::WriteChatLogprobs(LazyText& json) {
  json.Append(R"({"content":)");
  json.AppendList(output_.num_rows(), [this](size_t index, std::string& text) {
    const Row row = RowAt(index);
    text += '{';
    AppendChatMembers(row.sampled, tokenizer_, text);
    text += R"(,"top_logprobs":[)";
    for (size_t i = 0; i < row.top.size(); ++i) {
      text += i == 0 ? "{" : ",{";
      AppendChatMembers(row.top[i], tokenizer_, text);
      text += '}';
    }
    text += "]}";
  });
  json.Append("}");
}

void ChoiceJson::WriteTextLogprobs(LazyText& json) {
  const size_t num_rows = num_echoed_ + output_.num_rows();
  const auto spell = [this](const TokenLogprob& entry) {
    return Spelling(tokenizer_.BytesOf(entry.token));
  };
  json.Append(R"({"tokens":)");
  json.AppendList(num_rows, [this, spell](size_t index, std::string& text) {
    text += Dump(spell(RowAt(index).sampled));
  });
  json.Append(R"(,"token_logprobs":)");
  json.AppendList(num_rows, [this](size_t index, std::string& text) {
    const Row row = RowAt(index);
    text += row.is_scored ? Dump(row.sampled.logprob) : "null";
  });
  json.Append(R"(,"top_logprobs":)");
  json.AppendList(num_rows, [this, spell](size_t index, std::string& text) {
    const Row row = RowAt(index);
    OrderedJson top;
    // Of tokens that are spelled alike, the likeliest stands.
    for (const TokenLogprob& each : row.top) top.emplace(spell(each), each.logprob);
    if (row.is_scored) top.emplace(spell(row.sampled), row.sampled.logprob);
    text += top.dump();
  });
  json.Append(R"(,"text_offset":)");
  json.AppendList(num_rows,
                  [this](size_t index, std::string& text) { text += Cat(NextOffset(index)); });
  json.Append("}");
}

int64_t ChoiceJson::NextOffset(size_t index) {
  const Token token = RowAt(index).sampled.token;
  std::string piece = detokenizer_.Push(token);
  if (index < num_echoed_) {
    // The text has the special tokens that it spelled out, and not those that were added to it.
    const std::string own = tokenizer_.BytesOf(token);
    if (piece.empty() && !FindInvalidUtf8(own) && unlisted_echo_.starts_with(own)) piece = own;
    unlisted_echo_.remove_prefix(std::min(unlisted_echo_.size(), piece.size()));
  }
  const auto begins_character = [](char byte) { return (byte & 0xC0) != 0x80; };
  return std::exchange(num_characters_,
                       num_characters_ + std::ranges::count_if(piece, begins_character));
}

}  // namespace kvrelay::http::openai
