#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/engine/update.h"
#include "decode_service/serving/generate_request.h"

namespace kvrelay {

// The figures of each tenant's latest requests, for the worker's page. It keeps no text and no
// tokens. Thread-safe.
class RequestLog {
 public:
  static constexpr size_t kMaxEntriesPerTenant = 32;

  struct Entry {
    std::string request_id;
    TimePoint arrival;
    // These two are as of the latest token. `timing.total` runs on until the request ends.
    Usage usage;
    Timing timing;
    std::optional<absl::Status> outcome;  // Absent until the request ends.
  };

  // Names an entry.
  struct Handle {
    Tenant tenant;
    int64_t number;  // Of the tenant's requests before this one.
  };

  // Adds an entry, and drops the tenant's oldest if it has too many.
  Handle Add(const Request& request);
  // These two do nothing if the entry has been dropped.
  void Update(Handle handle, const GenerationUpdate& update);
  void Refuse(Handle handle, absl::Status why);

  // Newest first.
  std::vector<Entry> EntriesOf(Tenant tenant) const;

 private:
  struct History {
    std::deque<Entry> entries;  // Newest first.
    int64_t num_added = 0;
  };

  // Null if the entry has been dropped. The caller holds `mutex_`.
  Entry* Find(Handle handle);

  mutable std::mutex mutex_;
  std::map<Tenant, History> histories_;
};

}  // namespace kvrelay
