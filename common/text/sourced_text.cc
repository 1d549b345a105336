#include "common/text/sourced_text.h"

#include <algorithm>

namespace kvrelay {

void SourcedText::Append(std::string_view text, Source source) {
  const size_t begin = text_.size();
  text_ += text;
  if (source == Source::kTemplate || text.empty()) return;
  if (!spans_.empty() && spans_.back().end == begin && spans_.back().source == source) {
    spans_.back().end = text_.size();
  } else {
    spans_.push_back({begin, text_.size(), source});
  }
}

SourcedText SourcedText::From(size_t offset) const {
  SourcedText rest;
  rest.text_ = text_.substr(offset);
  for (auto span = FirstSpanEndingAfter(offset); span != spans_.end(); ++span) {
    rest.spans_.push_back(
        {std::max(span->begin, offset) - offset, span->end - offset, span->source});
  }
  return rest;
}

SourcedText SourcedText::Before(size_t offset) const {
  SourcedText start;
  start.text_ = text_.substr(0, offset);
  for (const Span& span : spans_) {
    if (span.begin >= offset) break;
    start.spans_.push_back({span.begin, std::min(span.end, offset), span.source});
  }
  return start;
}

Source SourcedText::SourceOf(size_t begin, size_t end) const {
  Source source = Source::kTemplate;
  for (auto span = FirstSpanEndingAfter(begin); span != spans_.end() && span->begin < end; ++span) {
    source = std::max(source, span->source);
  }
  return source;
}

std::vector<SourcedText::Span>::const_iterator SourcedText::FirstSpanEndingAfter(
    size_t offset) const {
  return std::ranges::upper_bound(spans_, offset, {}, &Span::end);
}

}  // namespace kvrelay
