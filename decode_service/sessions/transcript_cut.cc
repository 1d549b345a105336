// How a transcript follows an edit of its session's tokens.
#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "common/base/utf8.h"
#include "decode_service/sessions/token_text.h"
#include "decode_service/sessions/transcript.h"

namespace kvrelay {
namespace {

using Message = Transcript::Message;

// Which of a sequence's tokens an edit keeps. Indices are those before the edit.
class KeptTokens {
 public:
  KeptTokens(std::span<const SlotRange> ranges, int num_tokens) : num_before_(num_tokens + 1) {
    for (const auto [begin, end] : ranges) {
      std::fill(num_before_.begin() + begin + 1, num_before_.begin() + end + 1, 1);
    }
    std::partial_sum(num_before_.begin(), num_before_.end(), num_before_.begin());
  }

  int num_tokens() const { return static_cast<int>(num_before_.size()) - 1; }
  // The index, after the edit, of the first kept token from `index` on.
  int NewIndex(int index) const { return num_before_[index]; }
  int CountIn(SlotRange range) const { return NewIndex(range.end) - NewIndex(range.begin); }
  // There is nothing to cut beyond the sequence's ends, so those places count as kept.
  bool Has(int index) const {
    return index < 0 || index >= num_tokens() || CountIn({index, index + 1}) == 1;
  }

 private:
  std::vector<int> num_before_;
};

// The text of one message's tokens, of which an edit cuts some.
class CutText {
 public:
  // `written` is the message's own text, which decides what special tokens are spelled.
  CutText(SlotRange range, std::string_view written, const KeptTokens& kept,
          std::span<const Token> tokens, const Tokenizer& tokenizer)
      : range_(range),
        kept_(kept),
        text_(TokenText::OfContent(tokenizer, tokens.subspan(range.begin, range.size()), written)) {
  }

  const TokenText& text() const { return text_; }

  // The number of cut tokens among those that spell `bytes`.
  int CountCutIn(ByteRange bytes) const {
    const SlotRange own = text_.TokensOf(bytes);
    return own.size() - kept_.CountIn({range_.begin + own.begin, range_.begin + own.end});
  }

  // The number of cut tokens that spell anything from `offset` on, or follow it.
  int CountCutFrom(size_t offset) const {
    int first = text_.TokensOf({offset, offset}).begin;
    if (text_.OffsetOf(first) > offset) --first;
    const SlotRange rest{range_.begin + first, range_.end};
    return rest.size() - kept_.CountIn(rest);
  }

  // What stays of `part`. Half a character is cut whole.
  std::string LeftOf(ByteRange part) const {
    const std::string_view bytes = text_.bytes();
    std::string left;
    for (int first = 0, last = 0; first < range_.size(); first = last + 1) {
      for (last = first; last < range_.size() && kept_.Has(range_.begin + last);) ++last;
      size_t begin = std::clamp(text_.OffsetOf(first), part.begin, part.end);
      const size_t end = std::clamp(text_.OffsetOf(last), part.begin, part.end);
      while (begin < end && (bytes[begin] & 0xC0) == 0x80) ++begin;
      const std::string_view run = bytes.substr(begin, end - begin);
      left += run.substr(0, run.size() - UnfinishedUtf8Suffix(run));
    }
    return ToValidUtf8(left);
  }

 private:
  SlotRange range_;
  const KeptTokens& kept_;
  TokenText text_;
};

// What is left of a message, of whose tokens some are cut.
ChatMessage MessageLeftOf(const Message& message, const KeptTokens& kept,
                          std::span<const Token> tokens, const Tokenizer& tokenizer) {
  const ChatMessage& whole = *message.text;
  const std::string content = ContentAsText(whole), reasoning = whole.reasoning.value_or("");
  const CutText cut(*message.content, reasoning + content, kept, tokens, tokenizer);
  const TokenText& text = cut.text();
  ChatMessage left{.role = whole.role, .name = whole.name, .tool_call_id = whole.tool_call_id};
  if (!HasReasoningOrCalls(whole)) {
    // The tokens may spell more than the content: a line break of the header, or a stop string.
    left.content =
        cut.LeftOf(text.FindContent(content).value_or(ByteRange{0, text.bytes().size()}));
    return left;
  }
  // Whatever cannot be found among the tokens may be in those that are cut.
  const ByteRange thought = text.FindContent(reasoning).value_or(ByteRange());
  if (std::string rest = cut.LeftOf(thought); !rest.empty()) left.reasoning = std::move(rest);
  int num_cut_elsewhere = cut.CountCutFrom(thought.end);
  if (const std::optional<ByteRange> place = text.FindContent(content, thought.end)) {
    left.content = cut.LeftOf(*place);
    // The token at either end of the content may also spell a part of a call.
    const SlotRange own = text.TokensOf(*place);
    const size_t begin = text.OffsetOf(own.begin + (text.OffsetOf(own.begin) < place->begin));
    const size_t end = text.OffsetOf(own.end - (text.OffsetOf(own.end) > place->end));
    if (begin < end) num_cut_elsewhere -= cut.CountCutIn({begin, end});
  } else if (num_cut_elsewhere == 0) {
    left.content = content;
  }
  if (num_cut_elsewhere == 0) left.tool_calls = whole.tool_calls;
  return left;
}

// A template that takes one call in a message gets the others between the results, each in a turn
// with a header and an end token of its own. Returns whether such a turn of the first of `messages`
// is cut.
bool CutsLaterCall(std::span<const Message> messages, const KeptTokens& kept,
                   std::span<const Token> tokens, const Tokenizer& tokenizer) {
  if (messages.front().text->tool_calls.size() < 2) return false;
  std::vector<SlotRange> results;
  for (const Message& message : messages.subspan(1)) {
    if (message.text->role != "tool") break;
    if (message.content) results.push_back(*message.content);
  }
  std::ranges::sort(results, {}, &SlotRange::begin);
  for (size_t i = 1; i < results.size(); ++i) {
    const SlotRange framing{std::min(results[i - 1].end, results[i].begin), results[i].begin};
    if (kept.CountIn(framing) == framing.size()) continue;
    const TokenText text(tokenizer, tokens.subspan(framing.begin, framing.size()),
                         /*skip_special_tokens=*/false);
    const auto is_end = [&](Token token) {
      return std::ranges::count(tokenizer.eos_tokens(), token) > 0;
    };
    if (text.FindContent("assistant") ||
        std::ranges::count_if(tokens.subspan(framing.begin, framing.size()), is_end) > 1) {
      return true;
    }
  }
  return false;
}

bool Survives(const Message& message, SlotRange turn, bool is_last, const KeptTokens& kept) {
  if (!message.content) return turn.size() > 0 && kept.CountIn(turn) == turn.size();
  const SlotRange content = *message.content;
  if (kept.CountIn(content) > 0) return true;
  // Without any content it is still a message while the framing on both sides of it stays. The
  // last one needs only its end, since the next turn must know whose message that closes.
  const bool keeps_end =
      content.end < kept.num_tokens() ? kept.Has(content.end) : content.size() == 0;
  return keeps_end && (is_last || kept.Has(content.begin - 1));
}

// For each message, whether the edit leaves anything of it.
std::vector<bool> FindSurvivors(const Transcript& transcript, const KeptTokens& kept) {
  const std::vector<Message>& messages = transcript.messages;
  const std::vector<SlotRange> turns = transcript.Turns(kept.num_tokens());
  std::vector<bool> survives;
  for (size_t i = 0; i < messages.size(); ++i) {
    survives.push_back(Survives(messages[i], turns[i], i + 1 == messages.size(), kept));
  }
  // A chat may open with messages that no token holds, such as a system message that the template
  // prints only in the latest question. No cut can reach their text, so they go with the first
  // message that has a place.
  size_t first_placed = 0;
  while (first_placed < messages.size() && messages[first_placed].content == SlotRange{0, 0}) {
    ++first_placed;
  }
  if (first_placed < messages.size() && survives[first_placed]) return survives;
  for (size_t i = 0; i < first_placed; ++i) {
    const ChatMessage& text = *messages[i].text;
    if (!ContentAsText(text).empty() || HasReasoningOrCalls(text)) survives[i] = false;
  }
  return survives;
}

// Whether the edit leaves the tokens ending with the header of an answer.
bool AwaitsAnswer(const Transcript& transcript, const KeptTokens& kept) {
  const auto ends_at = [&](int end) {
    return end > 0 && kept.Has(end - 1) && kept.CountIn({end, kept.num_tokens()}) == 0;
  };
  const auto is_cut_answer = [&](const Message& message) {
    return message.text->role == "assistant" && message.content &&
           message.content->begin < kept.num_tokens() && ends_at(message.content->begin);
  };
  return (transcript.awaits_answer && ends_at(kept.num_tokens())) ||
         std::ranges::any_of(transcript.messages, is_cut_answer);
}

// What stays of the framing of a message that goes becomes part of the framing after it.
void JoinFraming(Transcript& transcript, const std::vector<bool>& survives,
                 const KeptTokens& kept) {
  int last_start = transcript.framing_start.value_or(kept.num_tokens());
  int* next_start = &last_start;
  for (size_t i = survives.size(); i-- > 0;) {
    auto& [text, first_token, content] = transcript.messages[i];
    if (survives[i]) {
      next_start = &first_token;
    } else if (content && kept.CountIn({std::min(content->begin, *next_start), *next_start}) == 0) {
      *next_start = std::min(*next_start, first_token);
    }
  }
  transcript.framing_start.reset();
  if (kept.CountIn({last_start, kept.num_tokens()}) > 0) {
    transcript.framing_start = kept.NewIndex(last_start);
  }
}

}  // namespace

void Transcript::Truncate(int num_kept, std::span<const Token> tokens, const Tokenizer& tokenizer) {
  const bool spelled_tokens = spells_tokens;
  // Some templates print the system message in the latest turn. When that turn is undone, the
  // message still comes first in the chat, and the next turn prints it again. Until then no token
  // holds it, and FindSurvivors() decides how long it stays.
  if (spells_tokens && messages.size() > 1 && messages[0].text->role == "system" &&
      messages[0].content && messages[1].content && messages[1].content->begin < num_kept &&
      num_kept <= messages[0].content->begin) {
    messages[0].content = SlotRange{0, 0};
  }
  Keep(std::vector<SlotRange>{{0, num_kept}}, tokens, tokenizer);
  spells_tokens = spelled_tokens;
}

void Transcript::Keep(std::span<const SlotRange> kept_ranges, std::span<const Token> tokens,
                      const Tokenizer& tokenizer) {
  spells_tokens = false;
  if (messages.empty() && !framing_start) return;
  FindContents(tokens, tokenizer);
  const KeptTokens kept(kept_ranges, std::ssize(tokens));
  const std::vector<bool> survives = FindSurvivors(*this, kept);
  awaits_answer = AwaitsAnswer(*this, kept);
  JoinFraming(*this, survives, kept);

  std::vector<Message> left;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (!survives[i]) continue;
    Message& message = left.emplace_back(messages[i]);
    message.first_token = kept.NewIndex(message.first_token);
    if (!message.content) continue;
    const SlotRange content = *message.content;
    if (kept.CountIn(content) < content.size()) {
      message.text = std::make_shared<ChatMessage>(MessageLeftOf(message, kept, tokens, tokenizer));
    }
    if (CutsLaterCall(std::span(messages).subspan(i), kept, tokens, tokenizer)) {
      ChatMessage without_calls = *message.text;
      without_calls.tool_calls.clear();
      message.text = std::make_shared<ChatMessage>(std::move(without_calls));
    }
    message.content = {kept.NewIndex(content.begin), kept.NewIndex(content.end)};
  }
  messages = std::move(left);
}

}  // namespace kvrelay
