#pragma once

#include <map>
#include <string_view>

#include "common/text/sourced_text.h"

namespace kvrelay::jinja {

// Who wrote the bytes of strings, by their address. Strings are views, so a slice or a trimmed
// string keeps its sources at no cost, and only code that copies bytes has to pass them on.
// Marked memory must stay allocated for as long as the map is used.
class SourceMap {
 public:
  struct Run {
    std::string_view text;
    Source source;
  };

  // No byte of `text` may have been marked before. Bytes that never are count as the template's.
  void Mark(std::string_view text, Source source);

  // A start of `text`, which must not be empty, whose bytes share a source.
  Run FirstRun(std::string_view text) const;

 private:
  struct Range {
    const char* end;
    Source source;
  };

  std::map<const char*, Range> ranges_;  // by their first byte
};

}  // namespace kvrelay::jinja
