#pragma once

#include <absl/status/status.h>

#include <memory>
#include <string>
#include <vector>

#include "common/format/positions.h"
#include "common/kv/page_lists.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// A copy of a sequence's KV outside the pool: in host memory, or in a session's file.
class SwappedKv {
 public:
  virtual ~SwappedKv() = default;

  // Writes `slots` of every layer to the same slots of `pages`, and a hybrid's recurrent state to
  // `state`. Fails if the copy is damaged.
  virtual absl::Status SwapIn(SlotRange slots, PageLists pages, StateId state,
                              KvStore& store) const = 0;
  // The number of tokens that the recurrent state stands for.
  virtual int num_state_tokens() const = 0;
  // A copy of the first `num_slots` that takes less memory, or null if there is none to save.
  virtual std::shared_ptr<const SwappedKv> Shrink(int /*num_slots*/) const { return nullptr; }
};

// Swapped-out KV in host memory. It is empty until its SwapOutOp has run, and immutable after.
class HostKv final : public SwappedKv {
 public:
  explicit HostKv(int num_state_tokens) : num_state_tokens_(num_state_tokens) {}
  void Fill(const KvStore& store, PageLists pages, int num_slots, StateId state);

  absl::Status SwapIn(SlotRange slots, PageLists pages, StateId state,
                      KvStore& store) const override;
  int num_state_tokens() const override { return num_state_tokens_; }
  std::shared_ptr<const SwappedKv> Shrink(int num_slots) const override;

 private:
  // The copy is cut into blocks, so that a shrunk one can share all but its last.
  static constexpr int kBlockSlots = 64;

  using Block = std::shared_ptr<const std::string>;

  int num_state_tokens_;
  KvGeometry geometry_;
  // [layer][first slot / kBlockSlots]. A recurrent layer's state is a single block.
  std::vector<std::vector<Block>> layers_;
};

}  // namespace kvrelay
