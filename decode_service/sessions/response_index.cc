#include "decode_service/sessions/response_index.h"

#include <algorithm>

namespace kvrelay {

int64_t ResponseBytes(const Session& response) {
  if (!response.response) return 0;  // Its record is unreadable.
  return std::ssize(response.response->history) + std::ssize(response.response->reply) +
         response.snapshot->size() * int64_t{sizeof(Token)};
}

void ResponseIndex::Add(const Session& response) {
  Share& share = shares_[response.tenant];
  share.responses.emplace(response.created_unix_ms, response.key());
  share.size_bytes += ResponseBytes(response);
  totals_.size_bytes += ResponseBytes(response);
  ++totals_.count;
  if (!response.snapshot->kv) return;
  holders_.emplace(response.created_unix_ms, response.key());
  num_held_tokens_ += response.snapshot->size();
}

void ResponseIndex::Remove(const Session& response) {
  const ByAge::value_type item(response.created_unix_ms, response.key());
  const auto share = shares_.find(response.tenant);
  if (share == shares_.end() || share->second.responses.erase(item) == 0) return;
  share->second.size_bytes -= ResponseBytes(response);
  if (share->second.responses.empty()) shares_.erase(share);
  totals_.size_bytes -= ResponseBytes(response);
  --totals_.count;
  if (holders_.erase(item) > 0) num_held_tokens_ -= response.snapshot->size();
}

std::optional<SessionKey> ResponseIndex::ChooseToRemove(MayChoose may_choose) const {
  const bool are_too_many = totals_.count > limits_.max_count;
  if (!are_too_many && totals_.size_bytes <= limits_.memory_bytes) return std::nullopt;
  std::optional<SessionKey> chosen;
  std::pair<int64_t, int64_t> highest_rank;  // The tenant's use, and then the response's age.
  for (const auto& [tenant, share] : shares_) {
    const auto oldest =
        std::ranges::find_if(share.responses, may_choose, &ByAge::value_type::second);
    if (oldest == share.responses.end()) continue;
    const std::pair<int64_t, int64_t> rank(
        are_too_many ? std::ssize(share.responses) : share.size_bytes, -oldest->first);
    if (chosen && rank <= highest_rank) continue;
    chosen = oldest->second;
    highest_rank = rank;
  }
  return chosen;
}

std::optional<SessionKey> ResponseIndex::ChooseToReleaseKv(MayChoose may_choose) const {
  if (num_held_tokens_ <= max_held_tokens_) return std::nullopt;
  const auto newest = std::prev(holders_.end());
  for (auto holder = holders_.begin(); holder != newest; ++holder) {
    if (may_choose(holder->second)) return holder->second;
  }
  return std::nullopt;
}

}  // namespace kvrelay
