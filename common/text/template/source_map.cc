#include "common/text/template/source_map.h"

#include <functional>
#include <iterator>

namespace kvrelay::jinja {
namespace {

// Unlike <, this also orders pointers into different allocations.
constexpr std::less<const char*> kIsBefore;

std::string_view UpTo(std::string_view text, const char* end) {
  return kIsBefore(end, text.data() + text.size()) ? text.substr(0, end - text.data()) : text;
}

}  // namespace

void SourceMap::Mark(std::string_view text, Source source) {
  if (source == Source::kTemplate || text.empty()) return;
  const Range range{text.data() + text.size(), source};
  const auto next = ranges_.upper_bound(text.data());
  if (next != ranges_.begin()) {
    Range& previous = std::prev(next)->second;
    if (previous.end == text.data() && previous.source == source) {
      previous = range;
      return;
    }
  }
  ranges_.emplace_hint(next, text.data(), range);
}

SourceMap::Run SourceMap::FirstRun(std::string_view text) const {
  const auto next = ranges_.upper_bound(text.data());
  if (next != ranges_.begin()) {
    const Range& previous = std::prev(next)->second;
    if (kIsBefore(text.data(), previous.end)) return {UpTo(text, previous.end), previous.source};
  }
  return {next == ranges_.end() ? text : UpTo(text, next->first), Source::kTemplate};
}

}  // namespace kvrelay::jinja
