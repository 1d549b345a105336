#include "common/text/stop_matcher.h"

#include <algorithm>
#include <utility>

namespace kvrelay {

StopMatcher::Stop::Stop(std::string stop) : text(std::move(stop)), border(text.size() + 1, 0) {
  for (size_t end = 1, size = 0; end < text.size(); ++end) {
    while (size > 0 && text[end] != text[size]) size = border[size];
    if (text[end] == text[size]) ++size;
    border[end + 1] = size;
  }
}

bool StopMatcher::Stop::Advance(char byte) {
  while (num_matched > 0 && text[num_matched] != byte) num_matched = border[num_matched];
  if (text[num_matched] == byte) ++num_matched;
  if (num_matched < text.size()) return false;
  num_matched = border[num_matched];
  return true;
}

StopMatcher::StopMatcher(std::span<const std::string> stops) {
  for (const std::string& stop : stops) {
    if (!stop.empty()) stops_.emplace_back(stop);
  }
}

StopMatcher::Result StopMatcher::Push(std::string_view piece, bool may_stop) {
  if (stopped_) return {"", true};
  for (const char byte : piece) {
    buffer_ += byte;
    size_t match_size = 0;
    for (Stop& stop : stops_) {
      if (stop.Advance(byte)) match_size = std::max(match_size, stop.text.size());
    }
    if (match_size > 0 && may_stop) {
      stopped_ = true;
      buffer_.resize(buffer_.size() - match_size);
      return {Release(0), true};
    }
  }
  size_t num_kept = 0;
  for (const Stop& stop : stops_) num_kept = std::max(num_kept, stop.num_matched);
  return {Release(num_kept), false};
}

std::string StopMatcher::Flush() {
  for (Stop& stop : stops_) stop.num_matched = 0;
  return Release(0);
}

std::string StopMatcher::Release(size_t num_kept) {
  const size_t end = buffer_.size() - num_kept;
  std::string text = buffer_.substr(num_released_, end - num_released_);
  num_released_ = end;
  // Moving no more bytes than were released keeps the cost linear under a long stop string.
  if (num_released_ >= num_kept) buffer_.erase(0, std::exchange(num_released_, 0));
  return text;
}

}  // namespace kvrelay
