#include "decode_service/http/anthropic/writers.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/json.h"
#include "common/base/json_string.h"
#include "common/base/status.h"
#include "decode_service/http/anthropic/blocks.h"
#include "decode_service/http/anthropic/signature.h"

namespace kvrelay::http::anthropic {
namespace {

using enum ContentBlock::Kind;

// The arguments of a call must be a JSON object.
std::string BlockJson(const ContentBlock& block, const std::string& signature) {
  if (block.kind == kText) return Cat(R"({"type":"text","text":)", JsonString(block.text), "}");
  if (block.kind == kThinking) {
    return Cat(R"({"type":"thinking","thinking":)", JsonString(block.text), R"(,"signature":)",
               JsonString(signature), "}");
  }
  return Cat(R"({"type":"tool_use","id":)", JsonString(block.id), R"(,"name":)",
             JsonString(block.name), R"(,"input":)", block.text.empty() ? "{}" : block.text, "}");
}

// What both writers know of the message so far, apart from its content.
class MessageState {
 public:
  explicit MessageState(MessageSettings settings) : settings_(std::move(settings)) {}

  void Note(const GenerationUpdate& update) { usage_ = update.usage; }

  std::vector<ContentBlock> Add(const ChoiceStep& step) {
    finish_reason_ = step.finish_reason;
    if (settings_.has_stop_sequences) stop_sequence_ = step.stop_string;
    return cutter_.Cut(step);
  }

  bool omits_thinking() const { return settings_.omits_thinking; }
  bool ends_with_whole_call() const { return finish_reason_ == FinishReason::kToolCalls; }

  // The members that come before the content.
  std::string HeadJson() const {
    return Cat(R"("id":)", JsonString(settings_.id),
               R"(,"type":"message","role":"assistant","model":)", JsonString(settings_.model));
  }

  // The two members that say why the answer has ended.
  std::string StopJson() const {
    return Cat(R"("stop_reason":")", StopReason(), R"(","stop_sequence":)",
               stop_sequence_.empty() ? "null" : JsonString(stop_sequence_));
  }

  // The three counts of input add up to the prompt's length.
  std::string UsageJson(bool counts_output) const {
    const int num_cached = std::min(usage_.num_cached_tokens, usage_.num_prompt_tokens);
    return Cat(R"("usage":{"input_tokens":)", usage_.num_prompt_tokens - num_cached,
               R"(,"cache_creation_input_tokens":0,"cache_read_input_tokens":)", num_cached,
               R"(,"output_tokens":)", counts_output ? usage_.num_completion_tokens : 0, "}");
  }

 private:
  const char* StopReason() const {
    if (!stop_sequence_.empty()) return "stop_sequence";
    if (finish_reason_ == FinishReason::kStop || finish_reason_ == FinishReason::kToolCalls) {
      return cutter_.has_calls() ? "tool_use" : "end_turn";
    }
    return usage_.num_completion_tokens < settings_.max_tokens ? "model_context_window_exceeded"
                                                               : "max_tokens";
  }

  const MessageSettings settings_;
  BlockCutter cutter_;
  Usage usage_;
  FinishReason finish_reason_ = FinishReason::kNone;
  std::string stop_sequence_;
};

class MessageBodyWriter final : public BodyWriter {
 public:
  explicit MessageBodyWriter(MessageSettings settings) : state_(std::move(settings)) {}

  void Note(int /*prompt*/, GenerationUpdate& update) override { state_.Note(update); }

  void Add(int /*prompt*/, const ChoiceStep& step) override {
    for (ContentBlock& piece : state_.Add(step)) {
      if (piece.is_first_piece) {
        blocks_.push_back(std::move(piece));
      } else {
        blocks_.back().text += piece.text;
      }
    }
  }

  bool WritePart(LazyText& json) override {
    // Half of a call's arguments are no JSON, and would make the whole reply unreadable.
    if (!state_.ends_with_whole_call() && !blocks_.empty() && blocks_.back().kind == kToolUse &&
        !ParseJson(blocks_.back().text).ok()) {
      blocks_.back().text.clear();
    }
    json.Append(Cat("{", state_.HeadJson(), R"(,"content":)"));
    json.AppendList(blocks_.size(), [this](size_t index, std::string& text) {
      ContentBlock& block = blocks_[index];
      const bool is_omitted = block.kind == kThinking && state_.omits_thinking();
      const std::string signature = MakeSignature(is_omitted ? std::exchange(block.text, {}) : "");
      text += BlockJson(block, signature);
    });
    json.Append(Cat(",", state_.StopJson(), ",", state_.UsageJson(/*counts_output=*/true), "}"));
    return false;
  }

 private:
  MessageState state_;
  std::vector<ContentBlock> blocks_;
};

class MessageEventWriter final : public EventWriter {
 public:
  explicit MessageEventWriter(MessageSettings settings) : state_(std::move(settings)) {}

  void Note(int /*prompt*/, GenerationUpdate& update) override { state_.Note(update); }

  void Begin(Events& events) override {
    Send("message_start",
         Cat(R"(,"message":{)", state_.HeadJson(),
             R"(,"content":[],"stop_reason":null,"stop_sequence":null,)",
             state_.UsageJson(/*counts_output=*/false), "}"),
         events);
  }

  void Write(int /*prompt*/, const ChoiceStep& step, Events& events) override {
    for (const ContentBlock& piece : state_.Add(step)) {
      if (piece.is_first_piece) StartBlock(piece, events);
      if (piece.kind == kText) {
        SendDelta("text_delta", "text", piece.text, events);
      } else if (piece.kind == kToolUse) {
        SendDelta("input_json_delta", "partial_json", piece.text, events);
      } else if (state_.omits_thinking()) {
        omitted_reasoning_ += piece.text;
      } else {
        SendDelta("thinking_delta", "thinking", piece.text, events);
      }
    }
  }

  void End(Events& events) override {
    StopBlock(events);
    Send("message_delta",
         Cat(R"(,"delta":{)", state_.StopJson(), "},", state_.UsageJson(/*counts_output=*/true)),
         events);
    Send("message_stop", "", events);
  }

  void Fail(const HttpFailure& failure, Events& events) override {
    events.Add("error", AnthropicError(failure));
  }

 private:
  // Each of `members` begins with a comma.
  static void Send(std::string_view type, std::string_view members, Events& events) {
    events.Add(type, Cat(R"({"type":")", type, "\"", members, "}"));
  }

  void SendForBlock(std::string_view type, std::string_view members, Events& events) const {
    Send(type, Cat(R"(,"index":)", num_blocks_ - 1, members), events);
  }

  void SendDelta(const char* type, const char* member, std::string_view text,
                 Events& events) const {
    SendForBlock(
        "content_block_delta",
        Cat(R"(,"delta":{"type":")", type, R"(",")", member, R"(":)", JsonString(text), "}"),
        events);
  }

  void StartBlock(const ContentBlock& piece, Events& events) {
    StopBlock(events);
    open_kind_ = piece.kind;
    ++num_blocks_;
    const ContentBlock empty{.kind = piece.kind, .id = piece.id, .name = piece.name};
    SendForBlock("content_block_start",
                 Cat(R"(,"content_block":)", BlockJson(empty, /*signature=*/"")), events);
  }

  void StopBlock(Events& events) {
    if (!open_kind_) return;
    if (std::exchange(open_kind_, std::nullopt) == kThinking) {
      SendDelta("signature_delta", "signature",
                MakeSignature(std::exchange(omitted_reasoning_, {})), events);
    }
    SendForBlock("content_block_stop", "", events);
  }

  MessageState state_;
  std::optional<ContentBlock::Kind> open_kind_;
  int num_blocks_ = 0;
  std::string omitted_reasoning_;  // Of the open block.
};

const char* ErrorTypeOf(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    default:
      return status >= 500 ? "api_error" : "invalid_request_error";
  }
}

}  // namespace

std::unique_ptr<BodyWriter> MakeBodyWriter(MessageSettings settings) {
  return std::make_unique<MessageBodyWriter>(std::move(settings));
}

std::unique_ptr<EventWriter> MakeEventWriter(MessageSettings settings) {
  return std::make_unique<MessageEventWriter>(std::move(settings));
}

std::string AnthropicError(const HttpFailure& failure) {
  const std::string details =
      failure.code == kThreadUnsupported
          ? Cat(R"(,"details":{"error_code":")", failure.code, R"(","unsupported":[]})")
          : "";
  return Cat(R"({"type":"error","error":{"type":")", ErrorTypeOf(failure.status), R"(","message":)",
             JsonString(failure.message), details, "}}");
}

}  // namespace kvrelay::http::anthropic
