// The moves of KV that a KvManager asks for, as plain data. RunKvOps() carries them out.
#pragma once

#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "common/kv/edit_plan.h"
#include "common/kv/swapped_kv.h"
#include "kernels/views.h"

namespace kvrelay {

// Copies every layer of one page to another.
struct CopyOp {
  PageId from;
  PageId to;
};

// Copies the first `num_slots` of a page table to host memory.
struct SwapOutOp {
  std::vector<PageId> pages;
  int num_slots;
  std::shared_ptr<HostKv> to;
};

// Writes some slots of a swapped-out copy to the same slots of a page table.
struct SwapInOp {
  std::shared_ptr<const SwappedKv> from;
  SlotRange slots;
  std::vector<PageId> pages;
  uint64_t owner;  // the caller's name for the sequence
};

// Writes the pages that an edit changes.
struct EditOp {
  EditPlan plan;
  std::vector<PageId> old_pages;
  std::vector<PageId> new_pages;
};

using KvOp = std::variant<CopyOp, SwapOutOp, SwapInOp, EditOp>;

}  // namespace kvrelay
