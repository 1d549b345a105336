#include "common/text/stop_matcher.h"

#include <algorithm>
#include <utility>

namespace kvrelay {
namespace {

// How much of `stop` is matched when `byte` follows a match of `size` bytes.
uint32_t Follow(const std::string& stop, const uint32_t* borders, uint32_t size, char byte) {
  while (size > 0 && stop[size] != byte) size = borders[size - 1];
  return stop[size] == byte ? size + 1 : 0;
}

size_t Longest(const std::vector<uint32_t>& num_matched) {
  return num_matched.empty() ? 0 : std::ranges::max(num_matched);
}

}  // namespace

StopStrings::StopStrings(std::vector<std::string> texts) {
  if (texts.empty()) return;
  std::vector<uint32_t> borders;
  for (const std::string& stop : texts) {
    const size_t first = borders.size();
    for (size_t i = 0; i < stop.size(); ++i) {
      borders.push_back(i == 0 ? 0 : Follow(stop, &borders[first], borders.back(), stop[i]));
    }
  }
  shared_ = std::make_shared<Shared>(Shared{std::move(texts), std::move(borders)});
}

std::string_view StopStrings::Advance(std::span<uint32_t> num_matched, char byte) const {
  if (!shared_) return {};
  std::string_view longest;
  const uint32_t* borders = shared_->borders.data();
  uint32_t* size = num_matched.data();
  for (const std::string& stop : shared_->texts) {
    if (!stop.empty() && (*size = Follow(stop, borders, *size, byte)) == stop.size()) {
      if (stop.size() > longest.size()) longest = stop;
      *size = borders[*size - 1];
    }
    borders += stop.size();
    ++size;
  }
  return longest;
}

StopMatcher::StopMatcher(StopStrings stops)
    : stops_(std::move(stops)), visible_matches_(stops_.size()) {
  // Memory is reserved here so that decode steps allocate nothing.
  whole_matches_.reserve(stops_.size());
  if (!stops_.empty()) hidden_.reserve(1);
}

StopMatcher::Result StopMatcher::Push(std::string_view piece, bool may_stop) {
  return Scan(piece, may_stop, /*is_hidden=*/false);
}

StopMatcher::Result StopMatcher::PushHidden(std::string_view piece, bool may_stop) {
  if (whole_matches_.empty()) whole_matches_ = visible_matches_;
  if (!piece.empty() && !stops_.empty())
    hidden_.push_back({num_scanned_, num_scanned_ + piece.size()});
  return Scan(piece, may_stop, /*is_hidden=*/true);
}

StopMatcher::Result StopMatcher::Scan(std::string_view piece, bool may_stop, bool is_hidden) {
  if (!matched_.empty()) return {"", true};
  if (stops_.empty()) return {std::string(is_hidden ? "" : piece), false};
  for (const char byte : piece) {
    ++num_scanned_;
    if (!is_hidden) buffer_ += byte;
    std::string_view visible, whole;
    if (!is_hidden) visible = stops_.Advance(visible_matches_, byte);
    if (!whole_matches_.empty()) whole = stops_.Advance(whole_matches_, byte);
    if (may_stop && !(visible.empty() && whole.empty())) {
      matched_ = visible.size() > whole.size() ? visible : whole;
      buffer_.resize(buffer_.size() - std::max(visible.size(), NumVisibleInLast(whole.size())));
      return {Release(0), true};
    }
  }
  const size_t whole = Longest(whole_matches_);
  std::erase_if(hidden_, [&](const HiddenPiece& each) { return each.end + whole <= num_scanned_; });
  return {Release(std::max(Longest(visible_matches_), NumVisibleInLast(whole))), false};
}

size_t StopMatcher::NumVisibleInLast(size_t num_bytes) const {
  const size_t begin = num_scanned_ - num_bytes;
  for (const HiddenPiece& each : hidden_) {
    num_bytes -=
        std::clamp(each.end, begin, num_scanned_) - std::clamp(each.begin, begin, num_scanned_);
  }
  return num_bytes;
}

std::string StopMatcher::Flush() {
  std::ranges::fill(visible_matches_, 0);
  whole_matches_.clear();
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
