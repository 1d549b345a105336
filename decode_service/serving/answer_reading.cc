#include "decode_service/serving/answer_reading.h"

#include <xxhash.h>

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "common/base/utf8.h"
#include "decode_service/serving/answer.h"
#include "decode_service/sessions/token_text.h"

namespace kvrelay {
namespace {

ChatMessage ParseAnswerTokens(const ReplySyntax& syntax, const Tokenizer& tokenizer,
                              const AnswerTokens& tokens) {
  const TokenText text(tokenizer, tokens.answer, tokens.skip_special_tokens);
  const std::string_view bytes = text.bytes().substr(
      0, text.bytes().size() - std::min(text.bytes().size(), tokens.num_stop_bytes));
  const std::unique_ptr<ReplyParser> parser =
      syntax.NewParser(XXH3_64bits(tokens.prompt.data(), tokens.prompt.size_bytes()));
  ReplyDelta delta;
  size_t num_read = 0;
  for (int i = 0; i < std::ssize(tokens.answer) && text.OffsetOf(i) <= bytes.size(); ++i) {
    std::string_view piece = bytes.substr(num_read, text.OffsetOf(i + 1) - num_read);
    if (text.OffsetOf(i + 1) < bytes.size()) piece.remove_suffix(UnfinishedUtf8Suffix(piece));
    parser->Push(tokens.answer[i], ToValidUtf8(piece), delta);
    num_read += piece.size();
  }
  parser->Finish(delta);
  ChatMessage answer{"assistant"};
  AddToAnswer({.text = std::move(delta.content),
               .reasoning = std::move(delta.reasoning),
               .tool_calls = std::move(delta.calls)},
              answer);
  return answer;
}

}  // namespace

std::optional<ChatMessage> ReadAnswer(const PromptEncoder& encoder, const AnswerTokens& tokens,
                                      std::vector<Tool> tools, const ChatMessage& earlier,
                                      const ChatMessage& latest) {
  if (!encoder.chat_format()) return std::nullopt;
  std::set<std::string> names;
  for (Tool& tool : tools) {
    tool.is_strict = false;  // No grammar is needed.
    names.insert(tool.name);
  }
  for (const ToolCall& call : earlier.tool_calls) {
    if (names.insert(call.name).second) tools.push_back({call.name});
  }
  const absl::StatusOr<ReplyPlan> plan =
      encoder.chat_format()->PlanReply({.tools = std::move(tools)}, tokens.prompt, std::nullopt);
  if (!plan.ok() || !plan->syntax) return std::nullopt;

  ChatMessage answer = ParseAnswerTokens(*plan->syntax, encoder.tokenizer(), tokens);
  answer.name = earlier.name;
  if (!answer.reasoning) answer.reasoning = earlier.reasoning;  // The template has left it out.
  std::vector<ToolCall>& calls = answer.tool_calls;
  for (size_t i = 0; i < std::min(calls.size(), earlier.tool_calls.size()); ++i) {
    // Only the last one can have been cut short.
    if (i + 1 < earlier.tool_calls.size()) calls[i] = earlier.tool_calls[i];
    calls[i].id = earlier.tool_calls[i].id;
  }
  const size_t num_before = std::min(calls.size(), earlier.tool_calls.size());
  calls.resize(
      std::max(num_before, calls.size() - std::min(calls.size(), latest.tool_calls.size())));
  calls.insert(calls.end(), latest.tool_calls.begin(), latest.tool_calls.end());
  return answer;
}

}  // namespace kvrelay
