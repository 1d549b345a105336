#include "decode_service/serving/request_log.h"

#include <utility>

namespace kvrelay {

RequestLog::Handle RequestLog::Add(const Request& request) {
  const std::lock_guard lock(mutex_);
  History& history = histories_[request.tenant];
  history.entries.push_front({.request_id = request.id, .arrival = request.arrival});
  history.entries.front().usage.num_prompt_tokens = static_cast<int>(request.input.tokens.size());
  if (history.entries.size() > kMaxEntriesPerTenant) history.entries.pop_back();
  return {request.tenant, history.num_added++};
}

RequestLog::Entry* RequestLog::Find(Handle handle) {
  History& history = histories_.at(handle.tenant);
  const int64_t num_newer = history.num_added - 1 - handle.number;
  return num_newer < std::ssize(history.entries) ? &history.entries[num_newer] : nullptr;
}

void RequestLog::Update(Handle handle, const GenerationUpdate& update) {
  const std::lock_guard lock(mutex_);
  if (Entry* const entry = Find(handle)) {
    entry->usage = update.usage;
    entry->timing = update.timing;
    entry->outcome = update.outcome;
  }
}

void RequestLog::Refuse(Handle handle, absl::Status why) {
  const std::lock_guard lock(mutex_);
  if (Entry* const entry = Find(handle)) {
    entry->timing.total = Clock::now() - entry->arrival;
    entry->outcome = std::move(why);
  }
}

std::vector<RequestLog::Entry> RequestLog::EntriesOf(Tenant tenant) const {
  const std::lock_guard lock(mutex_);
  const auto found = histories_.find(tenant);
  if (found == histories_.end()) return {};
  std::vector<Entry> entries(found->second.entries.begin(), found->second.entries.end());
  for (Entry& entry : entries) {
    if (!entry.outcome) entry.timing.total = Clock::now() - entry.arrival;
  }
  return entries;
}

}  // namespace kvrelay
