#pragma once

#include <map>
#include <string_view>

#include "common/text/sourced_text.h"

namespace kvrelay::jinja {

// Records the Source of strings' bytes by their address. Strings are views, so a slice or a trimmed
// string keeps its sources at no cost, and only code that copies bytes has to pass them on. Marked
// memory must stay allocated for as long as the map is used.
class SourceMap {
 public:
  struct Run {
    std::string_view text;
    Source source;
  };

  // No byte of `text` may have been marked before. Unmarked bytes count as the template's.
  void Mark(std::string_view text, Source source);

  // Returns a prefix of `text` whose bytes have one source. `text` must not be empty.
  Run FirstRun(std::string_view text) const;

 private:
  struct Range {
    const char* end;
    Source source;
  };

  std::map<const char*, Range> ranges_;  // Indexed by their first byte.
};

}  // namespace kvrelay::jinja
