#include "common/transfer/residual_stream.h"

#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/base/status.h"

namespace kvrelay {
namespace {

uint64_t ResidualChecksum(const v1::PrefillResiduals& message) {
  const int32_t address[] = {message.layer(), message.first_position(), message.num_tokens()};
  return XXH3_64bits_withSeed(message.values().data(), message.values().size(),
                              XXH3_64bits(address, sizeof address));
}

}  // namespace

int MaxResidualTokens(int hidden_size) {
  constexpr int kMaxValues = 2 << 20;  // Half of the largest message that a worker accepts.
  return std::max(1, kMaxValues / hidden_size);
}

void WriteResiduals(const Residuals& residuals, SlotRange part, v1::PrefillResiduals& message) {
  const std::span<const float> values = residuals.ValuesOf(part);
  message.set_layer(residuals.layer);
  message.set_first_position(part.begin);
  message.set_num_tokens(part.size());
  message.set_values(values.data(), values.size_bytes());
  message.set_checksum(ResidualChecksum(message));
}

absl::StatusOr<Residuals> ReadResiduals(const v1::PrefillResiduals& message, int layer,
                                        SlotRange allowed, int hidden_size) {
  const int first = message.first_position(), count = message.num_tokens();
  const auto damaged = [&](const char* how) {
    return Error(absl::StatusCode::kDataLoss, "the residuals of ", count, " tokens at position ",
                 first, " and layer ", message.layer(), how);
  };
  if (message.layer() != layer || first < allowed.begin || count < 1 ||
      count > allowed.end - first) {
    return damaged(" are out of place");
  }
  const size_t num_values = static_cast<size_t>(count) * hidden_size;
  if (message.values().size() != num_values * sizeof(float)) return damaged(" have the wrong size");
  if (message.checksum() != ResidualChecksum(message)) return damaged(" fail their checksum");
  Residuals residuals{layer, {first, first + count}, std::vector<float>(num_values)};
  std::memcpy(residuals.values.data(), message.values().data(), message.values().size());
  return residuals;
}

void ResidualPipe::Put(Residuals residuals) {
  const std::lock_guard lock(mutex_);
  pieces_.push_back(std::move(residuals));
  changed_.notify_one();
}

void ResidualPipe::Close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  changed_.notify_one();
}

std::optional<int> ResidualPipe::AwaitStart(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, stop, [this] { return is_closed_ || !pieces_.empty(); });
  if (pieces_.empty()) return std::nullopt;
  return pieces_.front().tokens.begin;
}

Residuals ResidualPipe::Take(int max_tokens, TimePoint deadline, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, stop, deadline, [this] { return !pieces_.empty(); });
  Residuals taken;
  for (; !pieces_.empty(); pieces_.pop_front()) {
    if (!taken.empty() && taken.tokens.size() + pieces_.front().tokens.size() > max_tokens) break;
    taken.Append(std::move(pieces_.front()));
  }
  return taken;
}

}  // namespace kvrelay
