#include "common/runtime/placed_decoder.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/check.h"

namespace kvrelay {
namespace {

std::vector<Placement> PlacementOf(const ModelSizes& sizes, Backend& backend,
                                   const ModelSplit& split) {
  const int num_layers = static_cast<int>(sizes.layer_bytes.size());
  const int64_t last_bytes = sizes.BytesBeyond(split.num_host_layers, split.num_host_expert_layers);
  std::vector<Placement> placement;
  if (split.uses_host()) {
    placement.push_back({.device = split.host->name(),
                         .num_layers = split.num_host_layers,
                         .weight_bytes = sizes.total_bytes() - last_bytes});
  }
  placement.push_back({.device = backend.name(),
                       .is_accelerator = backend.accelerator() != nullptr,
                       .first_layer = split.num_host_layers,
                       .num_layers = num_layers - split.num_host_layers,
                       .weight_bytes = last_bytes});
  return placement;
}

std::optional<LongRopeInfo> LongRopeOf(const DecoderConfig& config) {
  if (config.ropes.empty() || config.ropes[0].type != Rope::Type::kLongRope) return std::nullopt;
  const Rope& rope = config.ropes[0];
  LongRopeInfo info{.original_context = rope.original_context,
                    .attention = AttentionSpecOf(config),
                    .short_rope = DescribeLongRope(rope, /*is_long=*/false),
                    .long_rope = DescribeLongRope(rope, /*is_long=*/true)};
  info.attention.ropes[0].frequencies = info.attention.ropes[0].long_frequencies;
  return info;
}

// Consecutive layers on one back end, with that back end's copy of the residual stream.
class Stage {
 public:
  Stage(const Decoder& decoder, Backend& backend, int first_layer, int end_layer,
        const ModelSplit& split = {}, Collectives* collectives = nullptr)
      : stream_size_(decoder.config().stream_size()),
        workspace_(decoder.CreateWorkspace(backend, first_layer, end_layer, split.host,
                                           std::max(0, split.num_host_expert_layers - first_layer),
                                           collectives)),
        hidden_(backend) {}

  Backend& backend() { return workspace_.backend; }
  Workspace& workspace() { return workspace_; }
  Rows Hidden(int num_rows) { return hidden_.Get(num_rows, stream_size_); }

  // Copies the residual stream from another stage.
  void TakeHidden(Stage& from, int num_rows) {
    backend().Write(from.backend().Download(from.Hidden(num_rows)), Hidden(num_rows));
  }

 private:
  const int stream_size_;
  Workspace workspace_;
  ScratchRows hidden_;
};

class PlacedDecoder final : public RankModel {
 public:
  PlacedDecoder(LoadedDecoder loaded, Backend& backend, const ModelSplit& split,
                Collectives* collectives = nullptr)
      : info_(DescribeModel(loaded, backend, split)),
        decoder_(std::move(loaded.decoder)),
        last_(*decoder_, backend, split.num_host_layers, info_.num_layers, split, collectives),
        host_(split.num_host_layers == 0
                  ? nullptr
                  : std::make_unique<Stage>(*decoder_, *split.host, 0, split.num_host_layers)),
        input_(host_ && !decoder_->config().tied_head ? *host_ : last_) {}

  const ModelInfo& info() const override { return info_; }

  void Reserve(const PassLimits& limits) override {
    const Rows hidden = last_.Hidden(limits.num_rows);
    Logits(limits.num_sequences);
    if (is_first_rank()) Embed(std::vector<Token>(kMaxEmbeddedTokens));
    // The residual stream goes to the host in a split model and in a shared prompt. This sizes the
    // buffer for that.
    last_.backend().Download(hidden);
    decoder_->Reserve(last_.workspace(), limits);
    last_.backend().Reserve(limits);
    limits_ = limits;
  }

  void CaptureGraphs(KvStore& store) override {
    if (!limits_ || info_.split.has_stray_experts()) return;
    graphs_.Capture(store, limits_->num_sequences, [&](const Batch& batch) {
      last_.workspace().caches.Plan(batch, store);
      std::unique_ptr<Graph> graph =
          last_.backend().Capture([&] { IssueLastStage(batch, [](int) {}); });
      last_.backend().Finish();
      return graph;
    });
  }

  Rows Forward(const Batch& batch, KvStore& store,
               absl::FunctionRef<void(int layer)> on_layer_stored) override {
    const int num_rows = std::ssize(batch.tokens());
    if (num_rows == 0) return {};
    Stage& holder = RunUpToLastStage(batch, store, on_layer_stored);
    if (batch.layers().end > last_.workspace().first_layer)
      RunLastStage(batch, store, on_layer_stored);
    if (!batch.layers().has_last() && is_first_rank()) {
      std::ranges::copy(holder.backend().Download(holder.Hidden(num_rows)),
                        batch.residuals().begin());
    }
    return Logits(std::ssize(batch.logit_rows()));
  }

  Rows StartForward(const Batch& batch, KvStore& store) override {
    KVRELAY_CHECK(batch.layers().is_all() && !batch.tokens().empty());
    RunUpToLastStage(batch, store, [](int) {});
    if (Graph* const graph = graphs_.Find(batch, store)) {
      graph->Replay();
    } else {
      IssueLastStage(batch, [](int) {});
    }
    return Logits(std::ssize(batch.logit_rows()));
  }

  void Finish() override { last_.backend().Finish(); }

  DecodeGraphs& graphs() override { return graphs_; }
  std::span<const float> DownloadStream() override { return Download(last_.Hidden(1)); }

  std::unique_ptr<Sampler> CreateSampler() override {
    return last_.backend().CreateSampler(info_.vocab_size);
  }

  std::span<const float> Download(Rows logits) override { return last_.backend().Download(logits); }

  std::span<const float> Embed(std::span<const Token> tokens) override {
    if (tokens.empty()) return {};
    const Rows rows = embeddings_.Get(static_cast<int>(tokens.size()), info_.hidden_size);
    decoder_->EmbedTokens(input_.backend(), tokens, rows);
    return input_.backend().Download(rows);
  }

 private:
  bool is_first_rank() const { return decoder_->config().rank.index == 0; }

  Rows Logits(int num_rows) {
    return logits_.Get(is_first_rank() ? num_rows : 0, info_.vocab_size);
  }

  // Plans the pass, makes its input and runs the host's layers. Returns the stage that then has the
  // residual stream, which is the last one if that has any of the batch's layers.
  Stage& RunUpToLastStage(const Batch& batch, KvStore& store,
                          absl::FunctionRef<void(int layer)> on_layer_stored) {
    const int num_rows = std::ssize(batch.tokens());
    KVRELAY_CHECK(!limits_ || (num_rows <= limits_->num_rows &&
                               std::ssize(batch.logit_rows()) <= limits_->num_sequences));
    const LayerRange layers = batch.layers();
    KVRELAY_CHECK(layers.is_all() || info_.can_share_prompts);
    const int num_host_layers = last_.workspace().first_layer;
    const bool uses_host = layers.begin < num_host_layers;
    const bool uses_last = layers.end > num_host_layers;
    if (uses_last) last_.workspace().caches.Plan(batch, store);

    Stage* holder = layers.has_first() ? &input_ : uses_host ? host_.get() : &last_;
    const auto move_to = [&](Stage& stage) {
      if (holder != &stage) stage.TakeHidden(*std::exchange(holder, &stage), num_rows);
    };
    const Rows input = holder->Hidden(num_rows);
    if (is_first_rank() && layers.has_first())
      decoder_->EmbedBatch(holder->backend(), batch, input);
    if (is_first_rank() && !layers.has_first()) holder->backend().Write(batch.residuals(), input);
    if (Collectives* const ranks = last_.workspace().collectives) ranks->Broadcast(input);
    if (uses_host) {
      host_->workspace().caches.Plan(batch, store);
      move_to(*host_);
      decoder_->RunLayers(host_->workspace(), layers, host_->Hidden(num_rows), /*logit_rows=*/{},
                          /*logits=*/{}, on_layer_stored);
    }
    if (uses_last) move_to(last_);
    return *holder;
  }

  // Issues the ops of the last stage's layers and of the head.
  void IssueLastStage(const Batch& batch, absl::FunctionRef<void(int layer)> on_layer_issued) {
    decoder_->RunLayers(last_.workspace(), batch.layers(), last_.Hidden(std::ssize(batch.tokens())),
                        batch.logit_rows(), Logits(std::ssize(batch.logit_rows())),
                        on_layer_issued);
  }

  // Runs those ops to their end, and announces each layer once its KV has really been written.
  void RunLastStage(const Batch& batch, const KvStore& store,
                    absl::FunctionRef<void(int layer)> on_layer_stored) {
    Backend& backend = last_.backend();
    // A back end on the host has finished an op when the call returns.
    if (!backend.accelerator()) return IssueLastStage(batch, on_layer_stored);

    const int first_layer = last_.workspace().first_layer;
    if (Graph* const graph = graphs_.Find(batch, store)) {
      graph->Replay();
      backend.Finish();
      for (int layer = first_layer; layer < info_.num_layers; ++layer) on_layer_stored(layer);
      return;
    }
    // The host runs far ahead of the device, so it queues the whole pass and then follows it.
    IssueLastStage(batch, [](int) {});
    for (int layer = first_layer; layer < info_.num_layers; ++layer) {
      if (!batch.layers().Contains(layer)) continue;
      last_.workspace().caches.AwaitStored(layer);
      on_layer_stored(layer);
    }
    backend.Finish();
  }

  const ModelInfo info_;
  const std::unique_ptr<const Decoder> decoder_;
  Stage last_;                         // Has the last layers and the head.
  const std::unique_ptr<Stage> host_;  // Has the first layers. Null unless the model is split.
  Stage& input_;                       // Whichever of the two has the embedding tables.

  ScratchRows logits_{last_.backend()};
  // Embed() has memory of its own, because growing the others would invalidate the graphs.
  ScratchRows embeddings_{input_.backend()};

  std::optional<PassLimits> limits_;
  DecodeGraphs graphs_;
};

}  // namespace

ModelInfo DescribeModel(const LoadedDecoder& loaded, Backend& backend, const ModelSplit& split) {
  const DecoderConfig& config = loaded.decoder->config();
  const AttentionSpec attention = AttentionSpecOf(config);
  const std::vector<LayerShape> shapes = config.LayerShapes();
  return {.architecture = config.model_type,
          .vocab_size = config.vocab_size,
          .max_context = config.max_context,
          .num_layers = config.num_layers(),
          .num_heads = attention.num_heads,
          .num_kv_heads = attention.num_kv_heads,
          .head_dim = attention.head_dim,
          .hidden_size = config.hidden_size,
          .attention = attention,
          .num_parameters = loaded.num_parameters,
          .weight_bytes = loaded.sizes.total_bytes(),
          .eos_tokens = config.eos_tokens,
          .fingerprint = loaded.fingerprint,
          .load_seconds = loaded.load_seconds,
          .placement = PlacementOf(loaded.sizes, backend, split),
          .split = split,
          .long_rope = LongRopeOf(config),
          .layer_shapes = shapes,
          .can_share_prompts =
              config.layer_inputs.size == 0 && std::ranges::all_of(shapes, &LayerShape::has_pages),
          .takes_embeddings = config.layer_inputs.size == 0,
          .sliding_window = config.sliding_window()};
}

std::unique_ptr<Model> PlaceDecoder(LoadedDecoder loaded, Backend& backend,
                                    const ModelSplit& split) {
  return std::make_unique<PlacedDecoder>(std::move(loaded), backend, split);
}

std::unique_ptr<RankModel> PlaceRank(std::unique_ptr<Decoder> decoder, Backend& backend,
                                     Collectives& collectives) {
  return std::make_unique<PlacedDecoder>(LoadedDecoder{.decoder = std::move(decoder)}, backend,
                                         ModelSplit(), &collectives);
}

}  // namespace kvrelay
