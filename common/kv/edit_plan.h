#pragma once

#include <span>
#include <vector>

#include "common/kv/kv_cache.h"
#include "common/kv/kv_edit.h"
#include "common/kv/snapshot.h"
#include "kernels/kv_rewrite.h"

namespace kvrelay {

// One edit of one sequence, worked out before any page is touched. A page whose slots keep their
// places within it and their positions is carried over as it is. The others are written anew, so no
// page that is shared or published changes.
class EditPlan {
 public:
  EditPlan(const KvEdit& edit, const Provenance& before, int num_slots, int page_size);

  // For PageTable::PrepareToRearrange().
  std::span<const int> page_origins() const { return page_origins_; }

  // Edits `sequence`, and returns its new provenance. The pool must have the pages for it.
  Provenance Apply(PageTable& sequence, KvStore& store, const AttentionSpec& attention) const;

 private:
  void PlacePositions(const KvEdit& edit, int num_slots);
  void PlanPages(int page_size);
  bool Turns(int slot) const;
  std::shared_ptr<const Sinks> SinksOf(const PageTable& sequence, const KvStore& store) const;

  const Provenance before_;
  Provenance after_;
  std::vector<int> sources_;  // [new slot] its old slot
  int num_moved_sinks_ = 0;
  std::vector<int> page_origins_;
  std::vector<SlotMove> moves_;
};

}  // namespace kvrelay
