#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "decode_service/sessions/session.h"

namespace kvrelay {

// What a stored response counts against ResponseLimits::memory_bytes.
int64_t ResponseBytes(const Session& response);

// Keeps count of a worker's stored responses, and says which must go to keep them within their
// limits. Not thread-safe.
class ResponseIndex {
 public:
  struct Totals {
    int64_t count = 0;
    int64_t size_bytes = 0;
  };
  using MayChoose = absl::FunctionRef<bool(const SessionKey&)>;

  // The responses that hold KV may have `max_held_tokens` between them.
  ResponseIndex(const ResponseLimits& limits, int64_t max_held_tokens)
      : limits_(limits), max_held_tokens_(max_held_tokens) {}

  void Add(const Session& response);
  // `response` is the version that was added. Does nothing if none was.
  void Remove(const Session& response);

  // If a limit is exceeded, returns the oldest response of the tenant that uses most of it. So a
  // busy tenant displaces its own responses, and not those of a quiet one.
  std::optional<SessionKey> ChooseToRemove(MayChoose may_choose) const;
  // If too much KV is held, returns the oldest response that holds any, but never the newest.
  std::optional<SessionKey> ChooseToReleaseKv(MayChoose may_choose) const;

  const Totals& totals() const { return totals_; }

 private:
  using ByAge = std::set<std::pair<int64_t, SessionKey>>;
  struct Share {
    ByAge responses;
    int64_t size_bytes = 0;
  };

  const ResponseLimits limits_;
  const int64_t max_held_tokens_;
  std::map<Tenant, Share> shares_;
  Totals totals_;
  ByAge holders_;  // The responses that hold KV.
  int64_t num_held_tokens_ = 0;
};

}  // namespace kvrelay
