// The input is a byte that picks a format, a byte of options, and the text of an answer.
#include "common/base/utf8.h"
#include "tests/common/chat/chat_model.h"
#include "tests/fuzz/fuzz.h"

namespace kvrelay::test {

void Fuzz(std::string_view input) {
  static const auto& models = *[] {
    auto* all = new std::vector<ChatModel>;
    const Json by_name = ChatFixtures();
    for (const Json& spec : by_name) all->emplace_back(OrderedJson(spec));
    return all;
  }();
  if (input.size() < 2) return;
  const ChatModel& model = models[static_cast<uint8_t>(input[0]) % models.size()];
  const auto flags = static_cast<uint8_t>(input[1]);
  const bool is_enforced = (flags & 1) != 0;
  ChatOptions options = model.options;
  if (is_enforced) options.tool_choice.mode = ToolChoice::Mode::kRequired;
  options.continue_final_message = (flags & 2) != 0;
  const ReplyPlan plan = model.format->PlanReply(options, {}, std::nullopt).value();

  const std::vector<Token> tokens = model.Encode(ToValidUtf8(input.substr(2)));
  const ChatMessage answer = model.Parse(*plan.syntax, tokens);
  KVRELAY_CHECK(answer == model.Parse(*plan.syntax, tokens, 2 + flags / 4));
  KVRELAY_CHECK(!FindInvalidUtf8(answer.content) &&
                !FindInvalidUtf8(answer.reasoning.value_or("")));
  for (const ToolCall& call : answer.tool_calls) {
    KVRELAY_CHECK(!FindInvalidUtf8(call.arguments));
    KVRELAY_CHECK(is_enforced || ParseJson(call.arguments).value().is_object());
  }
}

}  // namespace kvrelay::test
