// How a transcript finds the tokens of messages that came without their places.
#include <algorithm>
#include <string>
#include <vector>

#include "decode_service/sessions/token_text.h"
#include "decode_service/sessions/transcript.h"

namespace kvrelay {
namespace {

// A chat from a file may point beyond the tokens that came with it, or call a content framing.
void ClampPlaces(Transcript& transcript, int num_tokens) {
  const auto clamp = [num_tokens](int& index) { index = std::min(index, num_tokens); };
  if (transcript.framing_start) clamp(*transcript.framing_start);
  for (Transcript::Message& message : transcript.messages) {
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
std::vector<size_t> LatestEnds(std::span<const Transcript::Message> messages,
                               std::string_view text) {
  const std::string reversed(text.rbegin(), text.rend());
  std::vector<size_t> ends(messages.size());
  size_t num_taken = 0;  // Bytes at the end of the text.
  for (size_t i = messages.size(); i-- > 0;) {
    ends[i] = text.size() - num_taken;
    const std::string content(TrimWhitespace(ContentAsText(*messages[i].text)));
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
void FindContentsInTurn(std::span<Transcript::Message> messages, SlotRange turn,
                        std::span<const Token> tokens, const Tokenizer& tokenizer) {
  const std::span<const Token> in_turn = tokens.subspan(turn.begin, turn.size());
  const TokenText text(tokenizer, in_turn, /*skip_special_tokens=*/false);
  size_t offset = 0;
  int framing_start = turn.begin;
  const std::vector<size_t> latest_ends = LatestEnds(messages, text.bytes());
  for (size_t i = 0; i < messages.size(); ++i) {
    Transcript::Message& message = messages[i];
    const std::optional<ByteRange> found = FindClosedContent(
        ContentAsText(*message.text), offset, latest_ends[i], text, in_turn, tokenizer);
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

std::vector<SlotRange> Transcript::Turns(int num_tokens) const {
  std::vector<SlotRange> turns(messages.size());
  SlotRange turn{num_tokens, num_tokens};
  for (size_t i = messages.size(); i-- > 0;) {
    if (messages[i].first_token < turn.begin) turn = {messages[i].first_token, turn.begin};
    turns[i] = turn;
  }
  return turns;
}

void Transcript::FindContents(std::span<const Token> tokens, const Tokenizer& tokenizer) {
  ClampPlaces(*this, std::ssize(tokens));
  const std::vector<SlotRange> turns = Turns(std::ssize(tokens));
  for (size_t first = 0, end = 0; first < messages.size(); first = end) {
    while (end < messages.size() && turns[end] == turns[first]) ++end;
    const std::span<Message> in_turn = std::span(messages).subspan(first, end - first);
    // A search cannot tell where calls end, so their turn stays unplaced, and any cut drops it
    // whole.
    const auto bars_search = [](const Message& message) {
      return message.content || HasReasoningOrCalls(*message.text);
    };
    if (std::ranges::any_of(in_turn, bars_search)) continue;
    FindContentsInTurn(in_turn, turns[first], tokens, tokenizer);
    // A turn that begins with a content, as an answer's does, has its framing in the turn before.
    Message& opening = in_turn.front();
    if (first > 0 && messages[first - 1].content && opening.content &&
        opening.content->begin == turns[first].begin) {
      opening.first_token = std::min(opening.first_token, messages[first - 1].content->end);
    }
  }
}

}  // namespace kvrelay
