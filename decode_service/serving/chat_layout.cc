// A template is a program, and does not say where it puts a content. So the chat is encoded a
// second time with a marker for each content. That shows the framing, and the contents of the real
// chat are what lies between the same framing there. An answer with reasoning or calls gets no
// marker, and is looked for between the contents around it.
#include "decode_service/serving/chat_layout.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "common/base/random.h"
#include "common/base/status.h"
#include "decode_service/serving/answer_place.h"
#include "decode_service/sessions/token_text.h"
#include "decode_service/sessions/transcript.h"

namespace kvrelay {
namespace {

// A marker is a random prefix and then the message's index, which has this added to give it a fixed
// number of digits.
constexpr int kIndexBase = 100'000;
constexpr size_t kIndexDigits = 6;

struct Marker {
  int message = 0;
  ByteRange place;
};

// Tokens with their text, special tokens included.
struct SpelledTokens {
  SpelledTokens(const Tokenizer& tokenizer, std::span<const Token> tokens)
      : tokens(tokens), text(tokenizer, tokens, /*skip_special_tokens=*/false) {}

  std::span<const Token> tokens;
  TokenText text;
};

// The start of the framing after a content, by which the content's end is recognised.
struct Closing {
  std::string_view text;         // Up to and with its first special token, or else all of it.
  std::optional<Token> special;  // That token.
  size_t special_offset = 0;     // Its place in `text`.
};

// In the order of the text, which need not be that of the messages.
std::vector<Marker> FindMarkers(std::string_view text, std::string_view prefix, int num_messages) {
  std::vector<Marker> markers;
  for (size_t begin = text.find(prefix); begin != std::string_view::npos;
       begin = text.find(prefix, begin + 1)) {
    const std::string digits(text.substr(begin + prefix.size(), kIndexDigits));
    int number = 0;
    if (absl::SimpleAtoi(digits, &number) && number >= kIndexBase &&
        number < kIndexBase + num_messages) {
      markers.push_back({number - kIndexBase, {begin, begin + prefix.size() + kIndexDigits}});
    }
  }
  return markers;
}

Closing ClosingIn(ByteRange framing, const SpelledTokens& marked, const Tokenizer& tokenizer) {
  const std::string_view text = marked.text.bytes().substr(framing.begin);
  const SlotRange range = marked.text.TokensOf(framing);
  for (int i = range.begin; i < range.end; ++i) {
    if (!tokenizer.IsSpecial(marked.tokens[i])) continue;
    return {text.substr(0, marked.text.OffsetOf(i + 1) - framing.begin), marked.tokens[i],
            marked.text.OffsetOf(i) - framing.begin};
  }
  return {text.substr(0, framing.end - framing.begin)};
}

// Where the content that starts at `begin` ends.
size_t FindContentEnd(const SpelledTokens& real, size_t begin, std::string_view content,
                      const Closing& closing) {
  const std::string_view rest = real.text.bytes().substr(begin);
  for (const std::string_view written : {content, TrimWhitespace(content)}) {
    if (rest.starts_with(written) && rest.substr(written.size()).starts_with(closing.text)) {
      return begin + written.size();
    }
  }
  // The template or the tokenizer has changed the content. It may spell a special token as text,
  // so it ends at the token itself where there is one.
  if (closing.special) {
    const auto tokens = real.tokens.subspan(real.text.TokensOf({begin, begin}).begin);
    const int index = std::ranges::find(tokens, *closing.special) - tokens.begin();
    const size_t offset = real.text.OffsetOf(real.tokens.size() - tokens.size() + index);
    return std::max(offset, begin + closing.special_offset) - closing.special_offset;
  }
  return begin +
         std::min(rest.size(), closing.text.empty() ? rest.size() : rest.find(closing.text));
}

struct Match {
  std::vector<std::optional<SlotRange>> ranges;
  bool has_same_framing = true;
};

Match MatchContents(std::span<const std::string> contents, const SpelledTokens& real,
                    const SpelledTokens& marked, std::string_view prefix,
                    const Tokenizer& tokenizer) {
  const std::string_view marked_text = marked.text.bytes();
  const std::vector<Marker> markers = FindMarkers(marked_text, prefix, std::ssize(contents));
  Match match{std::vector<std::optional<SlotRange>>(contents.size())};
  size_t marked_end = 0, real_end = 0;  // Of the content before.
  for (size_t i = 0; i < markers.size(); ++i) {
    const auto [message, place] = markers[i];
    const std::string_view framing = marked_text.substr(marked_end, place.begin - marked_end);
    const std::string_view rest = real.text.bytes().substr(real_end);
    const size_t begin = real_end + (std::ranges::mismatch(rest, framing).in1 - rest.begin());
    match.has_same_framing &= begin - real_end == framing.size();
    const size_t next = i + 1 < markers.size() ? markers[i + 1].place.begin : marked_text.size();
    real_end = FindContentEnd(real, begin, contents[message],
                              ClosingIn({place.end, next}, marked, tokenizer));
    marked_end = place.end;
    match.ranges[message] = real.text.TokensOf({begin, real_end});
  }
  return match;
}

// Places the messages that had no marker in the encoded chat.
void PlaceUnmarked(const PromptEncoder& encoder, std::span<const ChatMessage> messages,
                   bool is_last_open, ChatLayout& layout) {
  const int num_tokens = std::ssize(layout.tokens);
  std::vector<int> begins = {num_tokens};
  for (const std::optional<SlotRange>& range : layout.contents) {
    if (range) begins.push_back(range->begin);
  }
  std::ranges::sort(begins);
  std::optional<AnswerFinder> finder;
  int end = 0;  // Of the message before.
  for (size_t i = 0; i < messages.size(); ++i) {
    std::optional<SlotRange>& range = layout.contents[i];
    if (HasReasoningOrCalls(messages[i])) {
      if (!finder) finder.emplace(encoder, layout.tokens);
      const bool is_last = i + 1 == messages.size();
      const auto next = std::ranges::upper_bound(begins, end);
      range = finder->Find(messages[i], {end, next == begins.end() ? num_tokens : *next},
                           /*is_shared=*/!is_last && HasReasoningOrCalls(messages[i + 1]));
      if (is_last && is_last_open && begins.end() - next <= 1) range->end = num_tokens;
    }
    // A content that is left out stands, empty, at the end of the one before it.
    if (!range) range = {end, end};
    end = range->end;
  }
}

// Cuts the first message off `layout`, up to its end token.
absl::Status DropFirstMessage(const Tokenizer& tokenizer, ChatLayout& layout) {
  const std::optional<SlotRange> first = layout.contents.front();
  if (!first || first->end == std::ssize(layout.tokens) ||
      !tokenizer.IsSpecial(layout.tokens[first->end])) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "the chat template does not show where the session's last tool call ends, so "
                 "nothing can be appended after it; resend the chat");
  }
  layout.tokens.erase(layout.tokens.begin(), layout.tokens.begin() + first->end);
  layout.contents.erase(layout.contents.begin());
  for (std::optional<SlotRange>& range : layout.contents) {
    range = {std::max(0, range->begin - first->end), std::max(0, range->end - first->end)};
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ChatLayout> LayOutChat(const PromptEncoder& encoder, const Chat& chat, int num_old,
                                      PromptLength length) {
  if (num_old > 1 && !chat.messages[num_old - 1].tool_calls.empty()) {
    KVRELAY_ASSIGN_OR_RETURN(ChatLayout layout, LayOutChat(encoder, chat, num_old - 1, length));
    KVRELAY_RETURN_IF_ERROR(DropFirstMessage(encoder.tokenizer(), layout));
    return layout;
  }
  const auto encode = [&](const Chat& any, PromptLength allowed) {
    return num_old == 0 ? encoder.EncodeChat(any, allowed)
                        : encoder.EncodeAfter(any, num_old - 1, allowed);
  };
  ChatLayout layout;
  KVRELAY_ASSIGN_OR_RETURN(layout.tokens, encode(chat, length));

  std::vector<std::string> contents;
  for (int i = num_old; i < std::ssize(chat.messages); ++i) {
    contents.push_back(ContentAsText(chat.messages[i]));
  }
  const auto match_markers = [&](bool marks_empty_contents) -> Match {
    const std::string prefix = RandomId();
    Chat marked_chat = chat;
    for (int i = 0; i < std::ssize(contents); ++i) {
      ChatMessage& message = marked_chat.messages[num_old + i];
      if (HasReasoningOrCalls(message) || message.content_is_null) continue;
      if (contents[i].empty() && !marks_empty_contents) continue;
      if (!message.parts.empty()) message.parts.resize(1);
      (message.parts.empty() ? message.content : message.parts[0]) = Cat(prefix, kIndexBase + i);
    }
    // A template that reads the contents may refuse the markers, and the chat is no worse for that.
    const absl::StatusOr<std::vector<Token>> marked = encode(marked_chat, PromptLength::kAny);
    if (!marked.ok()) return {};
    const Tokenizer& tokenizer = encoder.tokenizer();
    return MatchContents(contents, {tokenizer, layout.tokens}, {tokenizer, *marked}, prefix,
                         tokenizer);
  };
  Match match = match_markers(/*marks_empty_contents=*/true);
  // Some templates leave an empty message out, so that a marker in it adds a turn.
  if (!match.has_same_framing && std::ranges::any_of(contents, &std::string::empty)) {
    match = match_markers(/*marks_empty_contents=*/false);
  }
  layout.contents = std::move(match.ranges);
  if (!layout.contents.empty()) {
    PlaceUnmarked(encoder, std::span(chat.messages).subspan(num_old),
                  chat.options.continue_final_message, layout);
  }
  layout.contents.resize(contents.size());
  return layout;
}

}  // namespace kvrelay
