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

// Copies a page, or a window page, to another.
struct CopyOp {
  PageId from;
  PageId to;
  bool is_window_page = false;
};

// Copies the first `num_slots` of a page table to host memory, with the state after them.
struct SwapOutOp {
  std::vector<PageId> pages;
  int num_slots;
  std::shared_ptr<HostKv> to;
  StateId state = kNoState;
  std::vector<PageId> window_pages = {};
};

// Writes some slots of a swapped-out copy to the same slots of a page table, and its state.
struct SwapInOp {
  std::shared_ptr<const SwappedKv> from;
  SlotRange slots;
  std::vector<PageId> pages;
  uint64_t owner;  // the caller's name for the sequence
  StateId state = kNoState;
  std::vector<PageId> window_pages = {};
};

// Writes the pages that an edit changes.
struct EditOp {
  EditPlan plan;
  std::vector<PageId> old_pages;
  std::vector<PageId> new_pages;
  std::vector<PageId> old_window_pages = {};
  std::vector<PageId> new_window_pages = {};
};

using KvOp = std::variant<CopyOp, SwapOutOp, SwapInOp, EditOp>;

}  // namespace kvrelay
