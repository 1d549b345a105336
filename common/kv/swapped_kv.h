#pragma once

#include <absl/status/status.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/format/positions.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// A copy of a sequence's KV outside the pool: in host memory, or in a session's file.
class SwappedKv {
 public:
  virtual ~SwappedKv() = default;

  // Writes `slots` of every layer to the same slots of `pages`. Fails if the copy is damaged.
  virtual absl::Status SwapIn(SlotRange slots, std::span<const PageId> pages,
                              KvStore& store) const = 0;
  // A copy of the first `num_slots` that takes less memory, or null if there is none to save.
  virtual std::shared_ptr<const SwappedKv> Shrink(int /*num_slots*/) const { return nullptr; }
};

// Swapped-out KV in host memory. It is empty until its SwapOutOp has run, and immutable after.
class HostKv final : public SwappedKv {
 public:
  void Fill(const KvStore& store, std::span<const PageId> pages, int num_slots);

  absl::Status SwapIn(SlotRange slots, std::span<const PageId> pages,
                      KvStore& store) const override;
  std::shared_ptr<const SwappedKv> Shrink(int num_slots) const override;

 private:
  // The copy is cut into blocks, so that a shrunk one can share all but its last.
  static constexpr int kBlockSlots = 64;

  KvGeometry geometry_;
  std::vector<std::shared_ptr<const std::string>> blocks_;  // [first slot / kBlockSlots][layer]
};

}  // namespace kvrelay
