#include "decode_service/http/anthropic/conversation.h"

#include <absl/functional/function_ref.h>

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "decode_service/http/anthropic/signature.h"

namespace kvrelay::http::anthropic {
namespace {

// Claude Code sends a system block that begins so. It changes with every request, which would
// defeat the prefix cache, and it is not meant for the model.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header";

void AppendLine(std::string_view line, std::string& text) {
  if (!text.empty() && !line.empty()) text += '\n';
  text += line;
}

// Prints a call's input with a space after each colon and comma, as models write it. Where a prompt
// takes the text as it is, the model then sees its own habit, and the prefix cache has the call.
std::string SpacedJson(const OrderedJson& value) {
  std::string text;
  bool is_in_string = false;
  bool is_escaped = false;
  for (const char byte : value.dump()) {
    text += byte;
    if (std::exchange(is_escaped, false)) continue;
    is_escaped = byte == '\\';
    if (byte == '"') is_in_string = !is_in_string;
    if (!is_in_string && (byte == ':' || byte == ',')) text += ' ';
  }
  return text;
}

// A content block that is being read.
struct GivenBlock {
  void Refuse(std::string_view allowed) const {
    fields.Fail("type", Cat("\"", type, "\" is not supported; here a block must be ", allowed));
  }

  Fields& fields;
  const std::string& path;  // As in "messages[2].content[0].".
  std::string type;
};

// Reads the member `name` of the object at `path`, which is a string or a list of blocks. The
// string and the text blocks go to `on_text`, and the other blocks to `on_other`.
void ReadContent(Fields& parent, const std::string& path, const char* name,
                 absl::FunctionRef<void(const std::string&)> on_text,
                 absl::FunctionRef<void(const GivenBlock&)> on_other) {
  const OrderedJson* content = parent.Take(name);
  if (!content) return;
  if (content->is_string()) return on_text(content->get_ref<const std::string&>());
  if (!content->is_array()) return parent.Fail(name, "must be a string or a list of blocks");
  for (size_t i = 0; i < content->size(); ++i) {
    const std::string block_path = Cat(path, name, "[", i, "].");
    Fields fields((*content)[i], block_path, &parent);
    fields.Ignore({"cache_control", "citations"});
    const GivenBlock block{fields, block_path, RequiredText(fields, "type")};
    block.type == "text" ? on_text(RequiredText(fields, "text")) : on_other(block);
    if (const absl::Status status = fields.Finish(); !status.ok()) return parent.Update(status);
  }
}

void RefuseAllButText(const GivenBlock& block) { block.Refuse("text"); }

std::string ReadSystemText(Fields& parent, const std::string& path, const char* name) {
  std::string text;
  const auto add = [&](const std::string& line) {
    if (!line.starts_with(kBillingHeader)) AppendLine(line, text);
  };
  ReadContent(parent, path, name, add, RefuseAllButText);
  return text;
}

// Makes the messages that chat templates expect: one system message at the start, roles that
// alternate, and each tool's result in a message of its own, right after the calls.
class TurnReader {
 public:
  explicit TurnReader(std::string system) : system_(std::move(system)) {}

  // `has_later_question` says whether a user's message comes after this one.
  void Read(Fields& message, const std::string& path, bool has_later_question) {
    const std::string role = RequiredText(message, "role");
    if (!message.Take("content")) message.Fail("content", "is missing");
    if (role == "user") {
      ReadQuestion(message, path);
    } else if (role == "assistant") {
      ReadAnswer(message, path);
    } else if (role == "system") {
      ReadInstruction(message, path, has_later_question);
    } else {
      message.Fail("role", "must be user, assistant or system");
    }
  }

  std::vector<ChatMessage> Finish() && {
    EndQuestion();
    if (!system_.empty()) messages_.insert(messages_.begin(), {"system", std::move(system_)});
    return std::move(messages_);
  }

 private:
  // Many templates refuse a system message that is not the first, and moving it there would change
  // the cached prefix. So a later one joins the user's turn.
  void ReadInstruction(Fields& message, const std::string& path, bool has_later_question) {
    message.Only("output_config", OrderedJson::object(), "set it for the whole request");
    const std::string text = ReadSystemText(message, path, "content");
    const std::string clear_at = message.Text("clear_at").value_or("never");
    if (clear_at != "never" && clear_at != "next_user_message") {
      message.Fail("clear_at", "must be never or next_user_message");
    }
    if (text.empty() || (clear_at != "never" && has_later_question)) return;
    AppendLine(text, messages_.empty() && !question_ ? system_ : Question());
  }

  void ReadQuestion(Fields& message, const std::string& path) {
    const size_t num_before = messages_.size();
    ReadContent(
        message, path, "content", [&](const std::string& text) { AppendLine(text, Question()); },
        [&](const GivenBlock& block) {
          block.type == "tool_result" ? ReadResult(block) : block.Refuse("text or tool_result");
        });
    if (messages_.size() == num_before) Question();  // Even an empty message is a turn.
  }

  void ReadResult(const GivenBlock& block) {
    Fields& fields = block.fields;
    ChatMessage result{.role = "tool", .tool_call_id = RequiredText(fields, "tool_use_id")};
    const auto call = names_by_id_.find(*result.tool_call_id);
    if (call == names_by_id_.end()) {
      return fields.Fail("tool_use_id", "is not the id of an earlier tool_use block");
    }
    result.name = call->second;
    ReadContent(
        fields, block.path, "content",
        [&](const std::string& text) { AppendLine(text, result.content); }, RefuseAllButText);
    const std::string status = fields.Text("status").value_or("completed");
    if (status != "completed" && status != "failed") {
      fields.Fail("status", "must be completed or failed: a call has one result");
    }
    // Templates have no field for this.
    if (fields.Bool("is_error").value_or(false) || status == "failed") {
      result.content.insert(0, "Error: ");
    }
    messages_.push_back(std::move(result));
  }

  void ReadAnswer(Fields& message, const std::string& path) {
    EndQuestion();
    if (messages_.empty() || messages_.back().role != "assistant") {
      messages_.push_back({"assistant"});
    }
    ChatMessage& answer = messages_.back();
    // The text blocks of one answer are pieces of one text, so nothing goes between them.
    std::string text;
    ReadContent(
        message, path, "content", [&](const std::string& piece) { text += piece; },
        [&](const GivenBlock& block) { ReadAnswerBlock(block, answer); });
    AppendLine(text, answer.content);
  }

  void ReadAnswerBlock(const GivenBlock& block, ChatMessage& answer) {
    Fields& fields = block.fields;
    if (block.type == "tool_use") {
      ToolCall call{RequiredText(fields, "id"), RequiredText(fields, "name")};
      const OrderedJson* input = fields.Take("input");
      if (!input || !input->is_object()) return fields.Fail("input", "must be an object");
      call.arguments = SpacedJson(*input);
      fields.Ignore({"caller"});
      names_by_id_[call.id] = call.name;
      answer.tool_calls.push_back(std::move(call));
    } else if (block.type == "thinking") {
      const std::string shown = RequiredText(fields, "thinking");
      const std::string omitted = OmittedReasoningOf(fields.Text("signature").value_or(""));
      if (shown.empty() && omitted.empty()) return;
      if (!answer.reasoning) answer.reasoning.emplace();
      *answer.reasoning += shown.empty() ? omitted : shown;
    } else if (block.type == "redacted_thinking") {
      fields.Ignore({"data"});  // Only Anthropic can read it.
    } else {
      block.Refuse("text, thinking, redacted_thinking or tool_use");
    }
  }

  std::string& Question() { return question_ ? *question_ : question_.emplace(); }

  void EndQuestion() {
    if (question_) messages_.push_back({"user", *std::exchange(question_, std::nullopt)});
  }

  std::string system_;
  std::vector<ChatMessage> messages_;
  // The text of the user's current turn. It waits here, so that it follows the turn's results.
  std::optional<std::string> question_;
  std::map<std::string, std::string> names_by_id_;  // Of the calls so far.
};

// A conversation that ends with an answer asks for the rest of that answer.
void SetPrefill(Fields& body, Chat& chat) {
  if (chat.messages.empty() || chat.messages.back().role != "assistant") return;
  const ChatMessage& last = chat.messages.back();
  if (!last.tool_calls.empty()) {
    body.Fail("messages", "ends with a tool_use block; add a user message with its tool_result");
  } else if (last.content.empty() && !last.reasoning) {
    chat.messages.pop_back();
  } else {
    chat.options.continue_final_message = true;
  }
}

}  // namespace

std::string RequiredText(Fields& fields, const char* name) {
  if (!fields.Take(name)) fields.Fail(name, "is missing");
  return fields.Text(name).value_or("");
}

Chat ReadConversation(Fields& body) {
  TurnReader reader(ReadSystemText(body, "", "system"));
  const OrderedJson* messages = body.Take("messages");
  if (!messages || !messages->is_array() || messages->empty()) {
    body.Fail("messages", "must be a list of at least one message");
    return {};
  }
  size_t last_question = messages->size() - 1;
  const auto is_question = [](const OrderedJson& message) {
    return message.contains("role") && message["role"] == "user";
  };
  while (last_question > 0 && !is_question((*messages)[last_question])) --last_question;

  for (size_t i = 0; i < messages->size(); ++i) {
    const std::string path = Cat("messages[", i, "].");
    Fields message((*messages)[i], path, &body);
    reader.Read(message, path, /*has_later_question=*/i < last_question);
    if (const absl::Status status = message.Finish(); !status.ok()) {
      body.Update(status);
      return {};
    }
  }
  Chat chat{.messages = std::move(reader).Finish()};
  SetPrefill(body, chat);
  return chat;
}

}  // namespace kvrelay::http::anthropic
