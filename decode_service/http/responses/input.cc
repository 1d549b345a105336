#include "decode_service/http/responses/input.h"

#include <absl/strings/str_join.h>

#include <map>
#include <optional>
#include <utility>

#include "common/base/status.h"
#include "decode_service/sessions/session.h"

namespace kvrelay::http::responses {
namespace {

constexpr char kParagraphBreak[] = "\n\n";

// Turns items into messages. One answer of the model's is a run of reasoning, assistant messages
// and calls, which chat templates expect as one message.
class ItemReader {
 public:
  explicit ItemReader(const std::string& instructions) {
    if (!instructions.empty()) messages_.push_back({"system", instructions});
  }

  // `list` names the items in errors.
  absl::Status Read(std::string_view list, const OrderedJson& items, Fields* body) {
    for (size_t i = 0; i < items.size(); ++i) {
      prefix_ = Cat(list, "[", i, "].");
      Fields item(items[i], prefix_, body);
      ReadItem(item);
      KVRELAY_RETURN_IF_ERROR(item.Finish());
    }
    return absl::OkStatus();
  }

  std::vector<ChatMessage> TakeMessages() { return std::move(messages_); }

 private:
  void ReadItem(Fields& item) {
    item.Ignore({"status", "phase"});
    // The id of one of our items ends with the response's id and the item's index in it.
    const std::string id = item.Text("id").value_or("");
    starts_answer_ |= id.size() > kResponseIdLength && id.ends_with("_0");
    const std::string type = item.Text("type").value_or("message");
    if (type == "message") {
      ReadMessage(item);
    } else if (type == "reasoning") {
      ReadReasoning(item);
    } else if (type == "function_call") {
      ReadCall(item);
    } else if (type == "function_call_output") {
      ReadResult(item);
    } else {
      item.Fail("type", Cat("\"", type.substr(0, 64),
                            "\" is not supported: send whole items of the "
                            "types message, reasoning, function_call and function_call_output"));
    }
    follows_message_ = type == "message";
  }

  void ReadMessage(Fields& item) {
    const std::string role = Required(item, "role");
    if (!item.Take("content")) item.Fail("content", "is missing");
    std::vector<std::string> texts = ReadTexts(item, "content");
    if (role == "assistant") {
      std::string& content = Answer().content;
      if (follows_message_ && !content.empty()) content += kParagraphBreak;
      content += absl::StrJoin(texts, "");
    } else if (role == "system" || role == "developer") {
      AddSystemText(absl::StrJoin(texts, kParagraphBreak));
    } else if (role == "user") {
      Add(role, std::move(texts));
    } else {
      item.Fail("role", "must be user, assistant, system or developer");
    }
  }

  // Many templates take only one system message, so consecutive ones are joined.
  void AddSystemText(const std::string& text) {
    if (messages_.empty() || messages_.back().role != "system") {
      messages_.push_back({"system", text});
    } else {
      messages_.back().content += kParagraphBreak + text;
    }
  }

  void ReadReasoning(Fields& item) {
    std::string text = absl::StrJoin(ReadTexts(item, "content"), "");
    const std::string summary = absl::StrJoin(ReadTexts(item, "summary"), kParagraphBreak);
    if (text.empty()) text = summary;
    if (item.TakeUnlessOff("encrypted_content") && text.empty()) {
      item.Fail("encrypted_content", "is another server's and cannot be read; leave the item out");
    }
    if (text.empty()) return;
    std::optional<std::string>& reasoning = Answer().reasoning;
    (reasoning ? reasoning->append(kParagraphBreak) : reasoning.emplace()) += text;
  }

  void ReadCall(Fields& item) {
    ToolCall call{Required(item, "call_id"), Required(item, "name"), Required(item, "arguments")};
    tool_of_call_[call.id] = call.name;
    Answer().tool_calls.push_back(std::move(call));
  }

  void ReadResult(Fields& item) {
    const auto call = tool_of_call_.find(Required(item, "call_id"));
    if (call == tool_of_call_.end()) {
      return item.Fail("call_id",
                       "matches no function_call before it; send that item too, or "
                       "previous_response_id");
    }
    if (!item.Take("output")) item.Fail("output", "is missing");
    ChatMessage& result = Add("tool", ReadTexts(item, "output"));
    result.tool_call_id = call->first;
    result.name = call->second;
  }

  // Reads a member that is a text or a list of parts.
  std::vector<std::string> ReadTexts(Fields& item, const char* name) const {
    const OrderedJson* value = item.Take(name);
    if (!value) return {};
    if (value->is_string()) return {value->get<std::string>()};
    std::vector<std::string> texts;
    if (!value->is_array()) {
      item.Fail(name, "must be a string or a list of parts");
      return texts;
    }
    for (const OrderedJson& object : *value) {
      Fields part(object, Cat(prefix_, name, "[", texts.size(), "]."), &item);
      const std::string type = Required(part, "type");
      if (type != "text" && !type.ends_with("_text") && type != "refusal") {
        part.Fail("type",
                  Cat("\"", type.substr(0, 64), "\" is not supported: the model reads only text"));
      }
      texts.push_back(Required(part, type == "refusal" ? "refusal" : "text"));
      part.Ignore({"annotations", "logprobs", "parsed"});
      item.Update(part.Finish());
    }
    return texts;
  }

  static std::string Required(Fields& fields, const char* name) {
    std::optional<std::string> text = fields.Text(name);
    if (!text) fields.Fail(name, "is missing");
    return std::move(text).value_or("");
  }

  ChatMessage& Add(const std::string& role, std::vector<std::string> texts) {
    ChatMessage& message = messages_.emplace_back(ChatMessage{role});
    if (texts.size() == 1) {
      message.content = std::move(texts.front());
    } else {
      message.parts = std::move(texts);
    }
    return message;
  }

  ChatMessage& Answer() {
    if (std::exchange(starts_answer_, false) || messages_.empty() ||
        messages_.back().role != "assistant")
      messages_.push_back({"assistant"});
    return messages_.back();
  }

  std::vector<ChatMessage> messages_;
  std::map<std::string, std::string> tool_of_call_;
  std::string prefix_;  // Names the item that is being read.
  bool follows_message_ = false;
  bool starts_answer_ = false;
};

}  // namespace

OrderedJson TakeInputItems(Fields& body) {
  const OrderedJson* input = body.Take("input");
  if (input && input->is_array()) return *input;
  OrderedJson items = OrderedJson::array();
  if (input && input->is_string()) {
    items.push_back(OrderedJson{{"role", "user"}, {"content", *input}});
  } else if (input) {
    body.Fail("input", "must be a string or a list of items");
  }
  return items;
}

absl::StatusOr<std::vector<ChatMessage>> MessagesOf(const std::string& instructions,
                                                    const OrderedJson& earlier_items,
                                                    const OrderedJson& new_items, Fields& body) {
  if (earlier_items.empty() && new_items.empty()) {
    return InvalidArgument("input must be a string or a list of at least one item");
  }
  ItemReader reader(instructions);
  KVRELAY_RETURN_IF_ERROR(reader.Read("previous_response_id", earlier_items, nullptr));
  KVRELAY_RETURN_IF_ERROR(reader.Read("input", new_items, &body));
  return reader.TakeMessages();
}

}  // namespace kvrelay::http::responses
