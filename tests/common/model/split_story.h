// One run of everything that an engine asks of a model and its store, to compare splits by.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "common/base/check.h"
#include "common/kv/run_kv_ops.h"
#include "common/runtime/layered_kv_store.h"
#include "common/runtime/model_loader.h"
#include "kernels/kv_rewrite.h"
#include "tests/support/files.h"

namespace kvrelay::test {

// A checkpoint of tests/data/models.
inline std::unique_ptr<Model> LoadSplit(std::string_view name, Backend& backend, ModelSplit split,
                                        const LoadOptions& options = {}) {
  return LoadModel(DataPath("models") / name, backend, options, split).value();
}

class SplitStory {
 public:
  SplitStory(Model& model, Backend& backend)
      : model_(model),
        geometry_(model.info().Geometry(kPageSize, DType::kF32)),
        store_(CreateKvStore(backend, model.info().split, geometry_,
                             /*num_pages=*/8 + kNumStates * geometry_.PagesPerState())) {
    model.Reserve({.num_rows = 12, .num_sequences = 2, .num_pages = 8});
    model.CaptureGraphs(*store_);
  }

  // Returns every logit and embedding that came out.
  std::vector<float> Run() && {
    Prefill();
    DecodeAForkToo();
    DecodeAfterAHandOff();
    VerifyATree();
    if (model_.info().has_rope()) DecodeAfterAnEdit();
    return std::move(results_);
  }

 private:
  using Pages = std::vector<PageId>;
  using Tokens = std::vector<Token>;
  static constexpr int kPageSize = 8;
  static constexpr int kNumStates = 3;

  void Prefill() {
    batch_.Add(Tokens{3, 14, 15, 9, 26, 5, 35, 8, 9}, 0, pages_, /*wants_logits=*/false);
    batch_.AddStateRun({.num_rows = 9, .to = 0});
    Forward();
    const std::span<const float> embedding = model_.Embed(Tokens{44});
    results_.assign(embedding.begin(), embedding.end());
    batch_.Add(Tokens{7, 9, 32, 38}, 9, pages_, /*wants_logits=*/true);
    batch_.AddStateRun({.num_rows = 4, .from = 0, .to = 1});
    if (model_.info().takes_embeddings) batch_.SetEmbedding(1, results_);
    Forward();
  }

  void DecodeAForkToo() {
    store_->CopyPage(pages_[1], 0);
    if (store_->window_store()) store_->window_store()->CopyPage(pages_[1], 0);
    batch_.Add(Tokens{46}, 13, pages_, /*wants_logits=*/true);
    batch_.AddStateRun({.num_rows = 1, .from = 1, .to = 0});
    batch_.Add(Tokens{26}, 13, Pages{pages_[0], 0}, /*wants_logits=*/true);
    batch_.AddStateRun({.num_rows = 1, .from = 1, .to = 2});
    Forward();
  }

  void DecodeAfterAHandOff() {
    const Pages arrived = {6, 7};
    const std::vector<StateId> sent_state = {0}, arrived_state = {1};
    for (int layer = 0; layer < num_layers(); ++layer) {
      const LayerShape shape = geometry_.ShapeOf(layer);
      if (shape == LayerShape()) continue;
      const int count = shape.has_pages() ? 14 : 1;
      std::vector<char> bytes(count * shape.SlotBytes(DType::kF32));
      store_->Gather({shape.has_pages() ? pages_ : sent_state, layer, 0, count}, DType::kF32,
                     bytes.data());
      store_->Scatter({shape.has_pages() ? arrived : arrived_state, layer, 0, count}, DType::kF32,
                      bytes.data());
    }
    batch_.Add(Tokens{43}, 14, arrived, /*wants_logits=*/true);
    batch_.AddStateRun({.num_rows = 1, .from = 1, .to = 1});
    Forward();
  }

  void VerifyATree() {
    batch_.Add(Tokens{2, 7, 18}, 12, Pages{pages_[0], 0}, /*wants_logits=*/false);
    batch_.SetParent(2, 0);
    batch_.AddStateRun({.first_row = 0, .num_rows = 1, .from = 2, .to = 2});
    batch_.AddStateRun({.first_row = 1, .num_rows = 1, .from = 2, .to = 1});
    batch_.AddStateRun({.first_row = 2, .num_rows = 1, .from = 2, .to = 0});
    batch_.WantLogits(2);
    Forward();
  }

  // Two slots come from the host, and the last four move up behind them.
  void DecodeAfterAnEdit() {
    const Pages edited = {1};
    const SlotMove moves[] = {{.from = 10, .to = 2, .count = 4, .rotates = true}};
    const KeyRotation rotations[] = {{0, 0}, {1, 1}, {10, 2}, {11, 3}, {12, 4}, {13, 5}};
    RewritePool(*store_, {pages_, edited, moves, 2, Gather(2), rotations, model_.info().attention},
                pages_, edited);
    batch_.Add(Tokens{38}, 6, edited, /*wants_logits=*/true);
    batch_.AddStateRun({.num_rows = 1, .from = 0, .to = 0});
    Forward();
  }

  // [layer][keys, values] of the first slots.
  std::vector<float> Gather(int count) const {
    std::vector<float> kv;
    for (int layer = 0; layer < num_layers(); ++layer) {
      const LayerShape shape = geometry_.ShapeOf(layer);
      if (!shape.has_pages()) continue;
      const size_t start = kv.size();
      kv.resize(start + count * shape.SlotBytes(DType::kF32) / sizeof(float));
      store_->Gather({pages_, layer, 0, count}, DType::kF32, &kv[start]);
    }
    return kv;
  }

  void Forward() {
    int num_stored = 0;
    const Rows logits =
        model_.Forward(batch_, *store_, [&](int layer) { KVRELAY_CHECK(layer == num_stored++); });
    KVRELAY_CHECK(num_stored == num_layers());
    batch_.Clear();
    if (logits.num_rows == 0) return;
    const std::span<const float> values = model_.Download(logits);
    results_.insert(results_.end(), values.begin(), values.end());
  }

  int num_layers() const { return model_.info().num_layers; }

  Model& model_;
  const KvGeometry geometry_;
  const std::unique_ptr<KvStore> store_;
  const Pages pages_ = {4, 2};
  Batch batch_{kPageSize};
  std::vector<float> results_;
};

// Infinite for a NaN.
inline float LargestDifference(const std::vector<float>& a, const std::vector<float>& b) {
  KVRELAY_CHECK(!a.empty() && a.size() == b.size());
  float largest = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    largest = std::max(largest, std::isnan(a[i] - b[i]) ? INFINITY : std::abs(a[i] - b[i]));
  }
  return largest;
}

}  // namespace kvrelay::test
