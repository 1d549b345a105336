// The input is a file for kvrelay-load: a trace, or prompts.
#include <cmath>

#include "bench/load/trace.h"
#include "common/base/utf8.h"
#include "tests/fuzz/fuzz.h"

namespace kvrelay::test {

void Fuzz(std::string_view input) {
  const absl::StatusOr<std::string> text = DecodeText(std::string(input));
  if (!text.ok() || !CheckUtf8(*text).ok()) return;
  for (const auto parse : {load::ParseTrace, load::ParsePrompts}) {
    const auto requests = parse(*text);
    if (!requests.ok()) continue;
    KVRELAY_CHECK(!requests->empty() && requests->front().at_s == 0);
    KVRELAY_CHECK(std::ranges::is_sorted(*requests, {}, &load::PlannedRequest::at_s));
    for (const load::PlannedRequest& request : *requests) {
      KVRELAY_CHECK(std::isfinite(request.at_s) && request.max_tokens >= 0);
      for (const load::Passage& passage : request.passages) KVRELAY_CHECK(passage.num_words >= 0);
    }
  }
}

}  // namespace kvrelay::test
