#pragma once

#include <memory>
#include <span>
#include <vector>

#include "common/kv/kv_edit.h"
#include "common/kv/provenance.h"
#include "kernels/kv_rewrite.h"

namespace kvrelay {

// One edit of one sequence, worked out before any page is touched. A page is carried over if its
// slots keep their offsets and their positions. The other pages are written anew, so no page that
// is shared or published ever changes. A plan serves for one successful KvManager::Edit().
class EditPlan {
 public:
  static constexpr int kNewPage = -1;

  // The sequence has `num_slots` before the edit.
  EditPlan(const KvEdit& edit, const Provenance& before, int num_slots, int page_size);

  // The sequence after the edit.
  int num_slots() const { return static_cast<int>(sources_.size()); }
  const Provenance& provenance() const { return after_; }
  // For each of its pages, the index that the page had in the old table, or kNewPage.
  std::span<const int> page_origins() const { return page_origins_; }

  // What is written to the new pages, as KvRewrite defines it. The moved sinks come from their
  // copy in provenance().
  int num_moved_sinks() const { return num_moved_sinks_; }
  std::span<const SlotMove> moves() const { return moves_; }
  std::span<const KeyRotation> rotations() const { return rotations_; }
  // That copy, if this edit is the first to move the sinks and must first read their KV into it.
  Sinks* sinks_to_fill() const { return sinks_to_fill_.get(); }

 private:
  void PlacePositions(const KvEdit& edit, const Positions& before, int num_slots);
  bool ChangesPosition(int slot, const Positions& before) const;
  void PlanPages(const Positions& before, int page_size);
  void PlanProvenance(const Provenance& before);
  void PlanRotations(const Positions& before);

  Provenance after_;
  std::vector<int> sources_;  // [new slot] its old slot
  int num_moved_sinks_ = 0;
  std::shared_ptr<Sinks> sinks_to_fill_;
  std::vector<int> page_origins_;
  std::vector<SlotMove> moves_;
  std::vector<KeyRotation> rotations_;
};

}  // namespace kvrelay
