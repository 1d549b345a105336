#include "common/runtime/tensor_parallel_model.h"

#include <unistd.h>

#include <algorithm>
#include <exception>
#include <utility>
#include <vector>

#include "common/base/check.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/thread_team.h"
#include "common/runtime/placed_decoder.h"
#include "common/runtime/sharded_kv_store.h"
#include "kernels/accelerator.h"

namespace kvrelay {
namespace {

class TensorParallelModel final : public Model {
 public:
  TensorParallelModel(LoadedRanks loaded, Backend& backend, const ModelSplit& split)
      : info_(DescribeModel(loaded.whole, backend, split)),
        backends_(split.RanksFrom(backend)),
        collectives_(backend.accelerator()->JoinRanks(backends_)),
        team_(split.num_ranks()) {
    for (int rank = 0; rank < split.num_ranks(); ++rank) {
      ranks_.push_back(
          PlaceRank(std::move(loaded.decoders[rank]), *backends_[rank], *collectives_[rank]));
    }
  }

  const ModelInfo& info() const override { return info_; }

  void Reserve(const PassLimits& limits) override {
    for (const auto& rank : ranks_) rank->Reserve(limits);
    is_reserved_ = true;
    ConnectForAllSizes(limits.num_rows);
  }

  // Every rank has a copy of the residual stream. They end up with the same bits only if every
  // collective of the pass has been done, by all of them and in one order.
  absl::Status Check(KvStore& store) override {
    Batch batch(store.geometry().page_size);
    const Token token = info_.vocab_size / 2;  // The first may be padding, which is all zeros.
    const PageId page = 0;
    batch.Add({&token, 1}, /*num_past=*/0, {&page, 1}, /*wants_logits=*/true);
    batch.AddStateRun({.num_rows = 1, .to = 0});
    Forward(batch, store, [](int) {});
    const std::span<const float> first = ranks_.front()->DownloadStream();
    for (size_t rank = 1; rank < ranks_.size(); ++rank) {
      if (std::ranges::equal(std::as_bytes(first), std::as_bytes(ranks_[rank]->DownloadStream())))
        continue;
      return Error(absl::StatusCode::kInternal, "ranks 0 and ", rank,
                   " disagree after a forward pass, so NCCL's all-reduce does not work between "
                   "these GPUs; NCCL_DEBUG=INFO shows how it connects them");
    }
    return absl::OkStatus();
  }

  // NCCL needs a collective to be in a graph on all ranks or on none.
  void CaptureGraphs(KvStore& store) override {
    OnAllRanks([&](int rank) { ranks_[rank]->CaptureGraphs(PoolOfRank(store, rank)); });
    int max_rows = ranks_.front()->graphs().size();
    for (const auto& rank : ranks_) max_rows = std::min(max_rows, rank->graphs().size());
    for (const auto& rank : ranks_) rank->graphs().Limit(max_rows);
  }

  // Only the first rank's progress is followed. Once it has stored a layer, it has been through the
  // all-reduces of the earlier ones, and so every rank has stored those.
  Rows Forward(const Batch& batch, KvStore& store,
               absl::FunctionRef<void(int layer)> on_layer_stored) override {
    if (batch.tokens().empty()) return {};
    int next = batch.layers().begin;
    const auto announce_until = [&](int end) {
      while (next < end) on_layer_stored(next++);
    };
    Rows logits;
    OnAllRanks([&](int rank) {
      const Rows own = ranks_[rank]->Forward(batch, PoolOfRank(store, rank), [&](int layer) {
        if (rank == 0 && info_.layer_shapes[layer] != LayerShape()) announce_until(layer);
      });
      if (rank == 0) logits = own;
    });
    announce_until(std::min(batch.layers().end, info_.num_layers));
    return logits;
  }

  Rows StartForward(const Batch& batch, KvStore& store) override {
    Rows logits;
    OnAllRanks([&](int rank) {
      const Rows own = ranks_[rank]->StartForward(batch, PoolOfRank(store, rank));
      if (rank == 0) logits = own;
    });
    return logits;
  }

  void Finish() override {
    OnAllRanks([&](int rank) { ranks_[rank]->Finish(); });
  }

  std::unique_ptr<Sampler> CreateSampler() override { return ranks_.front()->CreateSampler(); }
  std::span<const float> Download(Rows logits) override { return ranks_.front()->Download(logits); }
  std::span<const float> Embed(std::span<const Token> tokens) override {
    return ranks_.front()->Embed(tokens);
  }

 private:
  void OnAllRanks(absl::FunctionRef<void(int rank)> task) {
    KVRELAY_CHECK(is_reserved_);
    team_.Run([&](int rank) {
      try {
        task(rank);
      } catch (const std::exception& failure) {
        LogError("rank ", rank, " of ", ranks_.size(), " has failed: ", failure.what());
        _exit(1);
      }
    });
  }

  // NCCL chooses an algorithm by the size of a message, and connects for it at its first use. That
  // takes memory and time, which are better spent before the pool is sized than in a request.
  // The weights of each branch decide whether it is summed in f32 or in bf16, so both are covered.
  void ConnectForAllSizes(int max_rows) {
    std::vector<std::unique_ptr<Buffer>> buffers;
    for (Backend* backend : backends_) {
      buffers.push_back(backend->Allocate(int64_t{max_rows} * info_.hidden_size));
    }
    OnAllRanks([&](int rank) {
      const auto run_all_sizes = [&](void (Collectives::*collective)(Rows), DType dtype) {
        for (int num_rows = max_rows; num_rows > 0; num_rows /= 2) {
          (*collectives_[rank].*
           collective)(buffers[rank]->View(num_rows, info_.hidden_size, dtype));
        }
      };
      run_all_sizes(&Collectives::AllReduce, DType::kF32);
      run_all_sizes(&Collectives::AllReduce, DType::kBF16);
      run_all_sizes(&Collectives::Broadcast, DType::kF32);
      backends_[rank]->Finish();
    });
  }

  const ModelInfo info_;
  const std::vector<Backend*> backends_;
  const std::vector<std::unique_ptr<Collectives>> collectives_;
  std::vector<std::unique_ptr<RankModel>> ranks_;
  ThreadTeam team_;
  bool is_reserved_ = false;
};

}  // namespace

std::unique_ptr<Model> PlaceRanks(LoadedRanks loaded, Backend& backend, const ModelSplit& split) {
  return std::make_unique<TensorParallelModel>(std::move(loaded), backend, split);
}

}  // namespace kvrelay
