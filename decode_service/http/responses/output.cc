#include "decode_service/http/responses/output.h"

#include "common/base/json_string.h"
#include "common/base/status.h"

namespace kvrelay::http::responses {

std::string OutputItem::PartJson() const {
  return Cat(type == Type::kReasoning ? R"({"type":"reasoning_text")"
                                      : R"({"type":"output_text","annotations":[],"logprobs":[])",
             R"(,"text":)", JsonString(text), "}");
}

std::string OutputItem::ToJson(bool has_part) const {
  const std::string start = Cat(R"({"id":")", id, R"(","status":")", status, R"(","type":)");
  if (type == Type::kCall) {
    return Cat(start, R"("function_call","call_id":)", JsonString(call_id), R"(,"name":)",
               JsonString(name), R"(,"arguments":)", JsonString(text), "}");
  }
  return Cat(
      start,
      type == Type::kReasoning ? R"("reasoning","summary":[])" : R"("message","role":"assistant")",
      R"(,"content":[)", has_part ? PartJson() : "", "]}");
}

void ResponseBuilder::Add(const ChoiceStep& step) {
  if (step.token != kNoToken) ++num_tokens_;
  if (!step.reasoning.empty()) num_reasoning_tokens_ = num_tokens_;
  // The rest of the open call comes first, since anything else would close it.
  const int num_old_calls = std::ssize(item_of_call_);
  for (const ToolCallDelta& piece : step.tool_calls) {
    if (piece.index < num_old_calls) Append(items_[item_of_call_[piece.index]], piece.arguments);
  }
  AddText(OutputItem::Type::kReasoning, step.reasoning);
  AddText(OutputItem::Type::kMessage, step.text);
  for (const ToolCallDelta& piece : step.tool_calls) {
    if (piece.index < num_old_calls) continue;
    if (piece.index == std::ssize(item_of_call_)) {
      item_of_call_.push_back(std::ssize(items_));
      Open(OutputItem::Type::kCall, piece);
    }
    Append(items_[item_of_call_.at(piece.index)], piece.arguments);
  }
  if (step.finish_reason == FinishReason::kNone) return;
  // Even an empty answer needs an item, or a chat that replays it would lack the assistant's turn.
  if (items_.empty()) Open(OutputItem::Type::kMessage);
  status_ = step.finish_reason == FinishReason::kLength ? "incomplete" : "completed";
  Close(status_);
}

void ResponseBuilder::AddText(OutputItem::Type type, const std::string& delta) {
  if (delta.empty()) return;
  if (items_.empty() || items_.back().type != type) Open(type);
  Append(items_.back(), delta);
}

void ResponseBuilder::Open(OutputItem::Type type, const ToolCallDelta& call) {
  if (!items_.empty()) Close("completed");
  constexpr const char* kPrefixes[] = {"rs_", "msg_", "fc_"};  // By OutputItem::Type.
  const int index = std::ssize(items_);
  items_.push_back({type, index, Cat(kPrefixes[static_cast<int>(type)], head_->id, "_", index),
                    call.id, call.name});
  if (listener_) listener_->Opened(items_.back());
}

void ResponseBuilder::Close(const char* status) {
  items_.back().status = status;
  if (listener_) listener_->Closed(items_.back());
}

void ResponseBuilder::Append(OutputItem& item, const std::string& delta) {
  if (delta.empty()) return;
  item.text += delta;
  if (listener_) listener_->Grew(item, delta);
}

std::string ResponseBuilder::OutputJson() const {
  std::string json = "[";
  for (const OutputItem& item : items_) json += Cat(item.index > 0 ? "," : "", item.ToJson());
  return json + "]";
}

std::string ResponseBuilder::UsageJson() const {
  return Cat(R"({"input_tokens":)", usage_.num_prompt_tokens,
             R"(,"input_tokens_details":{"cache_write_tokens":0,"cached_tokens":)",
             usage_.num_cached_tokens, R"(},"output_tokens":)", num_tokens_,
             R"(,"output_tokens_details":{"reasoning_tokens":)", num_reasoning_tokens_,
             R"(},"total_tokens":)", usage_.num_prompt_tokens + num_tokens_, "}");
}

std::string ResponseBuilder::ToJson(std::string_view status, std::string_view error) const {
  return Cat(R"({"id":")", kIdPrefix, head_->id, R"(","object":"response","status":")", status,
             R"(","error":)", error, R"(,"incomplete_details":)",
             status == "incomplete" ? R"({"reason":"max_output_tokens"})" : "null", R"(,"output":)",
             OutputJson(), R"(,"usage":)", num_tokens_ > 0 ? UsageJson() : "null", ",",
             std::string_view{head_->settings}.substr(1));
}

}  // namespace kvrelay::http::responses
