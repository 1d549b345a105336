// A template is a program, and does not say where it puts a content. So the chat is encoded a
// second time with a marker for each content. That shows the framing, and the contents of the real
// chat are what lies between the same framing there.
#include "decode_service/serving/chat_layout.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "common/base/random.h"
#include "common/base/status.h"
#include "decode_service/sessions/token_text.h"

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
  // A content that is left out stands, empty, at the end of the one before it.
  int end = 0;
  for (std::optional<SlotRange>& range : match.ranges) {
    if (!range) range = {end, end};
    end = range->end;
  }
  return match;
}

}  // namespace

absl::StatusOr<ChatLayout> LayOutChat(const PromptEncoder& encoder, const Chat& chat, int num_old,
                                      PromptLength length) {
  const auto encode = [&](const Chat& any, PromptLength allowed) {
    return num_old == 0 ? encoder.EncodeChat(any, allowed)
                        : encoder.EncodeAfter(any, num_old - 1, allowed);
  };
  ChatLayout layout;
  KVRELAY_ASSIGN_OR_RETURN(layout.tokens, encode(chat, length));

  std::vector<std::string> contents;
  for (int i = num_old; i < std::ssize(chat.messages); ++i) {
    contents.push_back(chat.messages[i].content);
  }
  const auto match_markers = [&](bool marks_empty_contents) -> Match {
    const std::string prefix = RandomId();
    Chat marked_chat = chat;
    for (int i = 0; i < std::ssize(contents); ++i) {
      if (contents[i].empty() && !marks_empty_contents) continue;
      marked_chat.messages[num_old + i].content = Cat(prefix, kIndexBase + i);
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
  layout.contents.resize(contents.size());
  return layout;
}

}  // namespace kvrelay
