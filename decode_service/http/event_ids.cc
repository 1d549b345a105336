#include "decode_service/http/event_ids.h"

#include <charconv>
#include <string_view>
#include <utility>

#include "common/base/status.h"

namespace kvrelay::http {
namespace {

// A mark becomes a whole step, which is held until the stream has been replayed.
constexpr size_t kMaxMarks = 1 << 18;

// These remove what they read from the front of `text`, and return whether it was there.
bool TakeChar(std::string_view& text, char letter) {
  if (!text.starts_with(letter)) return false;
  text.remove_prefix(1);
  return true;
}

template <typename Number>
bool TakeNumber(std::string_view& text, Number& number) {
  if (text.starts_with('-')) return false;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  text.remove_prefix(end - text.data());
  return error == std::errc();
}

bool ParseOrigin(std::string_view text, ReplyOrigin& origin) {
  const auto take = [&text](auto& number) {
    return TakeChar(text, ';') && TakeNumber(text, number);
  };
  if (!take(origin.seed) || !take(origin.created) || !take(origin.session_revision) ||
      !TakeChar(text, ';')) {
    return false;
  }
  origin.request_id = text;
  return !text.empty();
}

bool ParseId(std::string_view id, size_t expected_number, ReceivedEvents& received) {
  size_t number = 0;
  if (!TakeNumber(id, number) || number != expected_number) return false;
  while (received.marks.size() <= kMaxMarks && TakeChar(id, ',')) {
    StreamMark& mark = received.marks.emplace_back();
    if (!TakeNumber(id, mark.choice)) return false;
    if (!TakeChar(id, '.')) continue;
    if (!TakeNumber(id, mark.token)) return false;
    mark.finishes = TakeChar(id, '!');
  }
  return number == 0 ? ParseOrigin(id, received.origin) : id.empty();
}

}  // namespace

std::string FormatEventId(size_t number, std::span<const StreamMark> marks,
                          const ReplyOrigin& origin) {
  std::string id = Cat(number);
  for (const StreamMark& mark : marks) {
    absl::StrAppend(&id, ",", mark.choice);
    if (mark.token != kNoToken) absl::StrAppend(&id, ".", mark.token, mark.finishes ? "!" : "");
  }
  if (number > 0) return id;
  return Cat(id, ";", origin.seed, ";", origin.created, ";", origin.session_revision, ";",
             origin.request_id);
}

absl::StatusOr<ReceivedEvents> ParseEventIds(std::vector<std::string> ids) {
  ReceivedEvents received{.ids = std::move(ids)};
  for (size_t i = 0; i < received.ids.size(); ++i) {
    const bool is_valid = ParseId(received.ids[i], i, received);
    if (received.marks.size() > kMaxMarks) {
      return InvalidArgument("resume holds more than ", kMaxMarks, " tokens; resume over gRPC");
    }
    if (is_valid) continue;
    return InvalidArgument("resume[", i, "] is not the id of a stream's event number ", i,
                           "; list the id of every event that arrived, unchanged and in order");
  }
  return received;
}

}  // namespace kvrelay::http
