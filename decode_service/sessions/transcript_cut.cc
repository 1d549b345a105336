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

std::span<const Token> Slice(std::span<const Token> tokens, SlotRange range) {
  return tokens.subspan(range.begin, range.size());
}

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

// The text that is left of a content, of whose tokens some are cut. Half a character is cut whole.
std::string TextLeftOf(const Message& message, const KeptTokens& kept,
                       std::span<const Token> tokens, const Tokenizer& tokenizer) {
  const SlotRange range = *message.content;
  // The tokens may spell more than the content: a line break of the header, or a stop string.
  const TokenText text =
      TokenText::OfContent(tokenizer, Slice(tokens, range), message.text->content);
  const std::string_view bytes = text.bytes();
  const ByteRange content =
      text.FindContent(message.text->content).value_or(ByteRange{0, bytes.size()});

  std::string left;
  for (int first = 0, last = 0; first < range.size(); first = last + 1) {
    for (last = first; last < range.size() && kept.Has(range.begin + last);) ++last;
    size_t begin = std::clamp(text.OffsetOf(first), content.begin, content.end);
    const size_t end = std::clamp(text.OffsetOf(last), content.begin, content.end);
    while (begin < end && (bytes[begin] & 0xC0) == 0x80) ++begin;
    const std::string_view run = bytes.substr(begin, end - begin);
    left += run.substr(0, run.size() - UnfinishedUtf8Suffix(run));
  }
  return ToValidUtf8(left);
}

// For each message, the tokens from its `first_token` up to the next one that differs.
std::vector<SlotRange> TurnsOf(std::span<const Message> messages, int num_tokens) {
  std::vector<SlotRange> turns(messages.size());
  SlotRange turn{num_tokens, num_tokens};
  for (size_t i = messages.size(); i-- > 0;) {
    if (messages[i].first_token < turn.begin) turn = {messages[i].first_token, turn.begin};
    turns[i] = turn;
  }
  return turns;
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
std::vector<bool> FindSurvivors(std::span<const Message> messages, const KeptTokens& kept) {
  const std::vector<SlotRange> turns = TurnsOf(messages, kept.num_tokens());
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
    if (!messages[i].text->content.empty()) survives[i] = false;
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

// A chat from a file may point beyond the tokens that came with it, or call a content framing.
void ClampPlaces(Transcript& transcript, int num_tokens) {
  const auto clamp = [num_tokens](int& index) { index = std::min(index, num_tokens); };
  if (transcript.framing_start) clamp(*transcript.framing_start);
  for (Message& message : transcript.messages) {
    clamp(message.first_token);
    if (!message.content) continue;
    clamp(message.content->begin);
    clamp(message.content->end);
    if (transcript.framing_start) {
      transcript.framing_start = std::max(*transcript.framing_start, message.content->end);
    }
  }
}

// For each message, the last offset in `text` at which its content can end with the contents of all
// later messages still after it. That is 0 if some of them are not there.
std::vector<size_t> LatestEnds(std::span<const Message> messages, std::string_view text) {
  const std::string reversed(text.rbegin(), text.rend());
  std::vector<size_t> ends(messages.size());
  size_t num_taken = 0;  // Bytes at the end of the text.
  for (size_t i = messages.size(); i-- > 0;) {
    ends[i] = text.size() - num_taken;
    const std::string_view content = TrimWhitespace(messages[i].text->content);
    const size_t place =
        FindText(reversed, std::string(content.rbegin(), content.rend()), num_taken);
    if (place == std::string_view::npos) break;
    num_taken = place + content.size();
  }
  return ends;
}

// Finds a content from `offset` on. A short one may also be a part of the framing before it. So if
// it occurs again close by, with a special token after it as most templates close a message, that
// place is taken instead, provided that it ends by `latest_end`.
std::optional<ByteRange> FindClosedContent(std::string_view content, size_t offset,
                                           size_t latest_end, const TokenText& text,
                                           std::span<const Token> tokens,
                                           const Tokenizer& tokenizer) {
  constexpr size_t kMaxFramingBytes = 4096;
  const std::optional<ByteRange> first = text.FindContent(content, offset);
  if (!first || first->begin == first->end || first->end >= latest_end) return first;
  const std::string_view near =
      text.bytes().substr(0, std::min(latest_end, first->end + kMaxFramingBytes));
  const std::string_view wanted = near.substr(first->begin, first->end - first->begin);
  for (size_t begin = first->begin; begin != std::string_view::npos;
       begin = near.find(wanted, begin + wanted.size())) {
    const ByteRange place{begin, begin + wanted.size()};
    const int next = text.TokensOf(place).end;
    const bool is_closed = next == std::ssize(tokens) || tokenizer.IsSpecial(tokens[next]);
    if (is_closed && text.OffsetOf(next) == place.end) return place;
  }
  return first;
}

// Finds the contents of messages that share a turn, in their order. If one is not there as it was
// sent, because the template changed it, the last message is given the rest of the turn.
void FindContentsInTurn(std::span<Message> messages, SlotRange turn, std::span<const Token> tokens,
                        const Tokenizer& tokenizer) {
  const TokenText text(tokenizer, Slice(tokens, turn), /*skip_special_tokens=*/false);
  size_t offset = 0;
  int framing_start = turn.begin;
  const std::vector<size_t> latest_ends = LatestEnds(messages, text.bytes());
  for (size_t i = 0; i < messages.size(); ++i) {
    Message& message = messages[i];
    const std::optional<ByteRange> found = FindClosedContent(
        message.text->content, offset, latest_ends[i], text, Slice(tokens, turn), tokenizer);
    if (!found) {
      if (framing_start < turn.end) messages.back().content = {framing_start, turn.end};
      return;
    }
    const SlotRange range = text.TokensOf(*found);
    message.content = {turn.begin + range.begin, turn.begin + range.end};
    message.first_token = std::min(framing_start, message.content->begin);
    framing_start = message.content->end;
    offset = found->end;
  }
}

}  // namespace

void Transcript::FindContents(std::span<const Token> tokens, const Tokenizer& tokenizer) {
  ClampPlaces(*this, std::ssize(tokens));
  const std::vector<SlotRange> turns = TurnsOf(messages, std::ssize(tokens));
  for (size_t first = 0, end = 0; first < messages.size(); first = end) {
    while (end < messages.size() && turns[end] == turns[first]) ++end;
    const std::span<Message> in_turn = std::span(messages).subspan(first, end - first);
    if (std::ranges::any_of(in_turn, [](const Message& m) { return m.content.has_value(); }))
      continue;
    FindContentsInTurn(in_turn, turns[first], tokens, tokenizer);
    // A turn that begins with a content, as an answer's does, has its framing in the turn before.
    Message& opening = in_turn.front();
    if (first > 0 && messages[first - 1].content && opening.content &&
        opening.content->begin == turns[first].begin) {
      opening.first_token = std::min(opening.first_token, messages[first - 1].content->end);
    }
  }
}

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
  const std::vector<bool> survives = FindSurvivors(messages, kept);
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
      message.text = std::make_shared<ChatMessage>(
          ChatMessage{message.text->role, TextLeftOf(message, kept, tokens, tokenizer)});
    }
    message.content = {kept.NewIndex(content.begin), kept.NewIndex(content.end)};
  }
  messages = std::move(left);
}

}  // namespace kvrelay
