#include "common/kv/run_kv_ops.h"

#include <utility>
#include <variant>

#include "common/base/check.h"

namespace kvrelay {
namespace {

void FillSinks(const KvStore& store, PageLists pages, Sinks& sinks) {
  const KvGeometry& geometry = store.geometry();
  sinks.kv.resize(sinks.num_slots * geometry.TokenBytes(DType::kF32) / sizeof(float));
  float* next = sinks.kv.data();
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    const LayerShape shape = geometry.ShapeOf(layer);
    if (!shape.has_pages()) continue;
    store.Gather(pages.Slots(geometry, layer, 0, sinks.num_slots), DType::kF32, next);
    next += sinks.num_slots * shape.SlotBytes(DType::kF32) / sizeof(float);
  }
}

void RunEdit(const EditOp& op, KvStore& store, AttentionLookup attention) {
  const EditPlan& plan = op.plan;
  if (Sinks* const sinks = plan.sinks_to_fill()) {
    FillSinks(store, {op.old_pages, op.old_window_pages}, *sinks);
  }
  std::span<const float> sink_kv;
  if (plan.num_moved_sinks() > 0) sink_kv = plan.provenance().sinks->kv;
  RewritePool(store,
              {.old_pages = op.old_pages,
               .new_pages = op.new_pages,
               .moves = plan.moves(),
               .num_given = plan.num_moved_sinks(),
               .given = sink_kv,
               .rotations = plan.rotations(),
               .attention = attention(plan.provenance().has_long_factors)},
              op.old_window_pages, op.new_window_pages);
}

void RunCopy(const KvOp& op, KvStore& store) {
  if (const auto* copy = std::get_if<CopyOp>(&op)) {
    return (copy->is_window_page ? *store.window_store() : store).CopyPage(copy->from, copy->to);
  }
  const auto* swap_out = std::get_if<SwapOutOp>(&op);
  KVRELAY_CHECK(swap_out != nullptr);
  swap_out->to->Fill(store, {swap_out->pages, swap_out->window_pages}, swap_out->num_slots,
                     swap_out->state);
}

}  // namespace

void RewritePool(KvStore& store, KvRewrite rewrite, std::span<const PageId> old_window_pages,
                 std::span<const PageId> new_window_pages) {
  store.Rewrite(rewrite);
  if (store.window_store() == nullptr) return;
  rewrite.old_pages = old_window_pages;
  rewrite.new_pages = new_window_pages;
  store.window_store()->Rewrite(rewrite);
}

std::vector<SwapInFailure> RunKvOps(std::span<const KvOp> ops, KvStore& store,
                                    AttentionLookup attention) {
  std::vector<SwapInFailure> failures;
  for (const KvOp& op : ops) {
    if (const auto* edit = std::get_if<EditOp>(&op)) {
      RunEdit(*edit, store, attention);
    } else if (const auto* swap_in = std::get_if<SwapInOp>(&op)) {
      absl::Status status = swap_in->from->SwapIn(
          swap_in->slots, {swap_in->pages, swap_in->window_pages}, swap_in->state, store);
      if (!status.ok()) failures.push_back({swap_in->owner, std::move(status)});
    } else {
      RunCopy(op, store);
    }
  }
  return failures;
}

void RunCopies(std::span<const KvOp> ops, KvStore& store) {
  for (const KvOp& op : ops) RunCopy(op, store);
}

}  // namespace kvrelay
