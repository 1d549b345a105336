#include "decode_service/serving/session_chat.h"

#include <absl/strings/str_format.h>
#include <xxhash.h>

#include <algorithm>
#include <string_view>

#include "common/base/status.h"
#include "common/base/utf8.h"
#include "decode_service/serving/answer_reading.h"
#include "decode_service/serving/chat_layout.h"
#include "decode_service/sessions/token_text.h"

namespace kvrelay {
namespace {

using Message = Transcript::Message;

// Puts into `chat` a short conversation that ends as `messages` do, after which the template writes
// what it would after them. They themselves may no longer be one that it accepts: a window or a
// removal can leave two answers in a row, or an answer first.
void AddStandInHistory(Chat& chat, std::span<const Message> messages) {
  if (messages.empty()) return;
  const ChatMessage& first = *messages.front().text;
  // Some templates repeat the system message in the latest turn.
  if (first.role == "system") chat.messages.push_back(first);
  if (first.role == "system" && messages.size() == 1) return;
  ChatMessage last = *messages.back().text;
  // EncodeAfter() needs a content that is one text.
  last.parts.clear();
  last.content_is_null = false;
  last.reasoning.reset();
  if (last.role != "user") chat.messages.push_back({"user", "?"});
  if (last.role != "user" && last.role != "assistant") {
    // Templates look up the call that a result belongs to.
    size_t caller = messages.size() - 1;
    while (caller > 0 && messages[caller].text->role == "tool") --caller;
    chat.messages.push_back(
        {.role = "assistant", .content = "!", .tool_calls = messages[caller].text->tool_calls});
  }
  chat.messages.push_back(std::move(last));
}

// Covers what a prompt says of the tools. Empty if there are none.
std::string DigestOfTools(std::span<const Tool> tools) {
  if (tools.empty()) return "";
  uint64_t hash = 0;
  for (const Tool& tool : tools) {
    for (const std::string& text :
         {tool.name, tool.description.value_or(""), tool.parameters_json}) {
      hash = XXH3_64bits_withSeed(text.data(), text.size(), hash);
    }
  }
  return absl::StrFormat("%016x", hash);
}

// Cuts `text` after the last place of `end`, if there is one.
void CutAfterLast(std::string_view end, std::string& text) {
  const std::string reversed(text.rbegin(), text.rend());
  const size_t place = FindText(reversed, std::string(end.rbegin(), end.rend()), 0);
  if (place != std::string::npos) text.resize(text.size() - place);
}

// How many of the first tokens of `framing` the session already ends with, as an answer does with
// its end token.
int CountWritten(std::span<const Token> session, std::span<const Token> framing,
                 const Tokenizer& tokenizer) {
  for (size_t count = std::min(session.size(), framing.size()); count > 0; --count) {
    if (std::ranges::equal(session.last(count), framing.first(count))) return count;
  }
  // A model may write its end token without the white space that the template puts before it.
  const auto end_token =
      std::ranges::find_if(framing, [&](Token token) { return tokenizer.IsSpecial(token); });
  const bool has_ended =
      end_token != framing.end() && !session.empty() && session.back() == *end_token;
  return has_ended ? end_token - framing.begin() + 1 : 0;
}

}  // namespace

absl::StatusOr<int> SessionChat::AddMessages(Chat chat, bool generates, PromptLength length,
                                             std::vector<Token>& tokens) {
  std::vector<Message>& messages = transcript_.messages;
  const size_t num_old = messages.size();
  if (num_old + chat.messages.size() >= Transcript::kMaxMessages) {
    return InvalidArgument("a session holds fewer than ", Transcript::kMaxMessages, " messages");
  }
  // Encoding the old messages again under the other option would change what they say.
  if (num_old > 0 && chat.options.parse_control_tokens != transcript_.parse_control_tokens) {
    transcript_.spells_tokens = false;
  }
  transcript_.parse_control_tokens = chat.options.parse_control_tokens;
  // A chat from a file may end in an answer's header and not say so.
  if (!transcript_.spells_tokens && !transcript_.framing_start && num_old > 0 &&
      messages.back().text->role != "assistant" && !FramingUnderWay(tokens).empty()) {
    transcript_.framing_start = messages.back().content->end;
  }
  const ChatOptions& options = chat.options;
  KVRELAY_RETURN_IF_ERROR(TakeTools(options));
  if (options.continue_final_message && chat.messages.empty() && ContinuesTokens(options)) {
    tokens.resize(messages.back().content->end);
    OpenLastMessage(generates, std::ssize(tokens));
    return static_cast<int>(tokens.size());
  }
  for (ChatMessage& message : chat.messages) transcript_.Add(std::move(message), 0, std::nullopt);

  // Rendered whole, the chat gets the very tokens that it would without a session. Once the tokens
  // are not the messages' alone, only what follows the last old message is rendered.
  const size_t first = transcript_.spells_tokens ? 0 : num_old;
  if (first == 0) transcript_.tools_digest = DigestOfTools(options.tools);
  chat.messages.clear();
  AddStandInHistory(chat, std::span(messages).first(first));
  const int num_stand_ins = std::ssize(chat.messages);
  for (size_t i = first; i < messages.size(); ++i) {
    chat.messages.push_back(*messages[i].text);
  }
  KVRELAY_ASSIGN_OR_RETURN(const ChatLayout layout,
                           LayOutChat(encoder_, chat, num_stand_ins, length));

  const int num_kept =
      transcript_.spells_tokens ? 0 : transcript_.framing_start.value_or(std::ssize(tokens));
  tokens.resize(num_kept);
  std::span<const Token> framing = layout.tokens;
  for (const std::optional<SlotRange>& content : layout.contents) {
    if (content) framing = framing.first(std::min<size_t>(framing.size(), content->begin));
  }
  const int num_written = first > 0 ? CountWritten(tokens, framing, encoder_.tokenizer()) : 0;
  tokens.insert(tokens.end(), layout.tokens.begin() + num_written, layout.tokens.end());

  const int size = std::ssize(tokens);
  int framing_start = Place(first, layout.contents, num_kept - num_written, num_kept);
  const bool are_placed = layout.contents.empty() || layout.contents.back();
  if (!are_placed) framing_start = size;
  transcript_.framing_start = framing_start;
  transcript_.awaits_answer = options.add_generation_prompt;
  if (generates) answer_ = {framing_start, size};
  if (options.continue_final_message) OpenLastMessage(generates, size);
  return num_kept;
}

absl::Status SessionChat::TakeTools(const ChatOptions& options) {
  callable_tools_.emplace();
  if (options.may_call()) callable_tools_ = options.tools;
  // Templates describe the tools near the start, which such a session does not render again.
  if (transcript_.spells_tokens || transcript_.messages.empty() || options.tools.empty() ||
      DigestOfTools(options.tools) == transcript_.tools_digest) {
    return absl::OkStatus();
  }
  return Error(absl::StatusCode::kFailedPrecondition,
               "the session's tokens are no longer a rendering of its messages, so it cannot be "
               "given other tools than those that it had then; send the same ones, or resend the "
               "chat");
}

bool SessionChat::ContinuesTokens(const ChatOptions& options) const {
  if (transcript_.messages.empty() || !transcript_.messages.back().content) return false;
  if (!transcript_.spells_tokens) return true;
  // A template would close unfinished reasoning or an unfinished call, or leave it out.
  const Message& last = transcript_.messages.back();
  return last.text->role == "assistant" && last.content->size() > 0 &&
         (HasReasoningOrCalls(*last.text) || ContentAsText(*last.text).empty()) &&
         (options.tools.empty() || DigestOfTools(options.tools) == transcript_.tools_digest);
}

void SessionChat::OpenLastMessage(bool generates, int num_tokens) {
  std::optional<SlotRange>& content = transcript_.messages.back().content;
  content = {content ? content->begin : num_tokens, num_tokens};
  transcript_.framing_start.reset();
  transcript_.awaits_answer = false;
  if (generates) TakeOpenMessage(num_tokens, /*of_any_role=*/true);
}

int SessionChat::Place(size_t first, std::span<const std::optional<SlotRange>> contents, int origin,
                       int framing_start) {
  for (size_t i = 0; i < contents.size(); ++i) {
    Message& message = transcript_.messages[first + i];
    message.first_token = framing_start;
    message.content.reset();
    if (!contents[i]) continue;
    message.content = {origin + contents[i]->begin, origin + contents[i]->end};
    message.first_token = std::min(framing_start, message.content->begin);
    framing_start = std::max(framing_start, message.content->end);
  }
  return framing_start;
}

bool SessionChat::TakeOpenMessage(int num_tokens, bool of_any_role) {
  if (transcript_.awaits_answer) {
    answer_ = {transcript_.framing_start.value_or(num_tokens), num_tokens};
    return true;
  }
  if (transcript_.messages.empty()) return false;
  const auto& [text, first_token, content] = transcript_.messages.back();
  if (!content || content->end != num_tokens || !(of_any_role || text->role == "assistant"))
    return false;
  answer_ = {first_token, content->begin, *text, num_tokens};
  transcript_.messages.pop_back();
  return true;
}

std::vector<Token> SessionChat::FramingUnderWay(std::span<const Token> tokens) const {
  const std::vector<Message>& messages = transcript_.messages;
  if (messages.empty() || !messages.back().content) return {};
  Chat chat;
  AddStandInHistory(chat, messages);
  chat.messages.back().tool_calls.clear();
  std::vector<Token> framing =
      encoder_.EncodeAfter(chat, std::ssize(chat.messages) - 1).value_or(std::vector<Token>());
  const std::span<const Token> written = tokens.subspan(messages.back().content->end);
  if (std::ranges::mismatch(written, framing).in1 != written.end()) return {};
  return framing;
}

std::vector<Token> SessionChat::TurnBreaks() const {
  const Tokenizer& tokenizer = encoder_.tokenizer();
  const Chat chat{{{"user", "?"}, {"assistant", "!"}, {"user", "?"}}};
  std::vector<Token> breaks = encoder_.EncodeAfter(chat, 1).value_or(std::vector<Token>());
  std::erase_if(breaks, [&](Token token) { return !tokenizer.IsSpecial(token); });
  breaks.insert(breaks.end(), tokenizer.eos_tokens().begin(), tokenizer.eos_tokens().end());
  return breaks;
}

void SessionChat::AddPlain(std::span<const Token> tokens, int num_old_tokens) {
  if (TakeOpenMessage(num_old_tokens, /*of_any_role=*/false)) {
    const auto end = std::ranges::find_first_of(tokens.subspan(num_old_tokens), TurnBreaks());
    if (end != tokens.end()) answer_->end = end - tokens.begin();
  }
  transcript_.spells_tokens = false;
  transcript_.framing_start.reset();
  transcript_.awaits_answer = false;
}

void SessionChat::Continue(std::span<const Token> tokens) {
  if (TakeOpenMessage(std::ssize(tokens), /*of_any_role=*/true)) return;
  // The model may write the rest of an answer's header, or answer without it.
  expected_framing_ = FramingUnderWay(tokens);
  if (expected_framing_.empty()) return AddPlain(tokens, std::ssize(tokens));
  answer_ = {transcript_.messages.back().content->end};
}

Transcript SessionChat::Finish(std::span<const Token> tokens, const TurnOutput& output,
                               bool skip_special_tokens) && {
  if (!answer_) return std::move(transcript_);
  if (!expected_framing_.empty()) {
    const auto [content, missing] =
        std::ranges::mismatch(tokens.subspan(answer_->first_token), expected_framing_);
    const bool has_header = missing == expected_framing_.end();
    if (content == tokens.end()) {
      transcript_.framing_start = answer_->first_token;
      transcript_.awaits_answer = has_header;
      return std::move(transcript_);
    }
    answer_->content_begin = content - tokens.begin();
    transcript_.spells_tokens &= has_header;
  }
  AddAnswer(*answer_, tokens, output, skip_special_tokens);
  transcript_.framing_start.reset();
  transcript_.awaits_answer = false;
  return std::move(transcript_);
}

std::string SessionChat::TextOf(const Answer& answer, std::span<const Token> tokens,
                                bool skip_special_tokens) const {
  const Tokenizer& tokenizer = encoder_.tokenizer();
  const std::string content = ContentAsText(answer.so_far);
  const int first_new = std::max(answer.content_begin, answer.so_far_end);
  // The earlier tokens may spell more than the content: the end of the header before it, which is
  // left out, and a stop string after it, which the answer has now gone past.
  const TokenText earlier = TokenText::OfContent(
      tokenizer, tokens.first(first_new).subspan(answer.content_begin), content);
  const TokenText added(tokenizer, tokens.subspan(first_new), skip_special_tokens);
  if (first_new == answer.content_begin) return ToValidUtf8(Cat(content, added.bytes()));
  const size_t begin = earlier.FindContent(content).value_or(ByteRange()).begin;
  return ToValidUtf8(Cat(earlier.bytes().substr(begin), added.bytes()));
}

ChatMessage SessionChat::WholeMessage(const Answer& answer, std::span<const Token> tokens,
                                      const TurnOutput& output, bool skip_special_tokens) const {
  const std::span<const Token> written = tokens.subspan(answer.content_begin);
  const bool is_output_alone = written.size() == output.tokens.size() && !answer.end &&
                               ContentAsText(answer.so_far).empty() &&
                               !HasReasoningOrCalls(answer.so_far);
  ChatMessage message = is_output_alone ? output.answer : answer.so_far;
  message.role = answer.so_far.role;
  message.name = answer.so_far.name;
  if (is_output_alone && callable_tools_) return message;

  // The answer is read from its tokens, less the text at their end that stopped the output.
  const std::string generated =
      ToValidUtf8(TokenText(encoder_.tokenizer(), output.tokens, skip_special_tokens).bytes());
  const size_t num_stop_bytes =
      generated.size() - std::min(generated.size(), output.answer.content.size());
  const bool has_all_tokens = answer.content_begin < answer.so_far_end || message.content.empty();
  if (message.role == "assistant" && (has_all_tokens || is_output_alone)) {
    std::optional<ChatMessage> parsed =
        ReadAnswer(encoder_,
                   {tokens.first(answer.content_begin), written, skip_special_tokens,
                    callable_tools_ ? 0 : num_stop_bytes},
                   callable_tools_.value_or(std::vector<Tool>()), answer.so_far, output.answer);
    // Parsed output does not show how long its stop was, but the answer ends as the output does.
    if (parsed && callable_tools_) {
      CutAfterLast(output.answer.content, parsed->content);
      if (parsed->reasoning) CutAfterLast(output.answer.reasoning.value_or(""), *parsed->reasoning);
    }
    if (parsed) return *std::move(parsed);
  }
  if (is_output_alone) return message;
  const std::string text = TextOf(answer, tokens, skip_special_tokens);
  message.content =
      ToValidUtf8(text.substr(0, text.size() - std::min(text.size(), num_stop_bytes)));
  message.parts.clear();
  message.content_is_null = false;
  return message;
}

void SessionChat::AddAnswer(const Answer& answer, std::span<const Token> tokens,
                            const TurnOutput& output, bool skip_special_tokens) {
  if (answer.end) {
    return transcript_.Add(WholeMessage(answer, tokens.first(*answer.end), {}, skip_special_tokens),
                           answer.first_token, SlotRange{answer.content_begin, *answer.end});
  }
  ChatMessage message = WholeMessage(answer, tokens, output, skip_special_tokens);
  // The end token is framing. An answer that lacks one is still open, and can be continued.
  const Tokenizer& tokenizer = encoder_.tokenizer();
  int end = std::ssize(tokens);
  if (answer.content_begin < end && tokenizer.IsSpecial(tokens.back()) &&
      !message.content.ends_with(tokenizer.BytesOf(tokens.back()))) {
    // The markers of reasoning and of calls can be special tokens too.
    const bool may_be_marker = message.content.empty() || HasReasoningOrCalls(message);
    if (!may_be_marker || std::ranges::count(TurnBreaks(), tokens.back()) > 0) --end;
  }
  transcript_.Add(std::move(message), answer.first_token, SlotRange{answer.content_begin, end});
}

}  // namespace kvrelay
