#include "common/model/decoder.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "common/base/check.h"
#include "common/model/fingerprint.h"
#include "common/model/layer_runner.h"
#include "common/model/scratch_rows.h"
#include "common/model/split_kv_store.h"

namespace kvrelay {
namespace {

// A larger step takes so long that launching its ops one by one costs nothing.
constexpr int kMaxRecordedRows = 128;

bool AllBelow(std::span<const int32_t> ids, int limit) {
  return std::ranges::all_of(ids, [limit](int32_t id) { return id >= 0 && id < limit; });
}

std::vector<Placement> PlacementOf(const DecoderWeights& weights, Backend& backend) {
  const auto& [host, num_host_layers] = weights.split;
  std::vector<Placement> placement;
  if (num_host_layers > 0) {
    placement.push_back({.device = host->name(),
                         .num_layers = num_host_layers,
                         .weight_bytes = weights.host_bytes});
  }
  placement.push_back({.device = backend.name(),
                       .is_accelerator = backend.accelerator() != nullptr,
                       .first_layer = num_host_layers,
                       .num_layers = static_cast<int>(weights.layers.size()) - num_host_layers,
                       .weight_bytes = weights.size_bytes - weights.host_bytes});
  return placement;
}

std::optional<LongRopeInfo> LongRopeOf(const DecoderConfig& config) {
  if (!config.rope || config.rope->type != Rope::Type::kLongRope) return std::nullopt;
  LongRopeInfo info{.original_context = config.rope->original_context,
                    .attention = AttentionOf(config),
                    .short_rope = DescribeLongRope(*config.rope, /*is_long=*/false),
                    .long_rope = DescribeLongRope(*config.rope, /*is_long=*/true)};
  RopeSpec& rope = info.attention.ropes.front();
  rope.frequencies = rope.long_frequencies;
  return info;
}

ModelInfo InfoOf(const DecoderConfig& config, const DecoderWeights& weights, Backend& backend) {
  return {.architecture = config.model_type,
          .vocab_size = config.vocab_size,
          .max_context = config.max_context,
          .num_layers = config.num_layers,
          .num_heads = config.num_heads,
          .num_kv_heads = config.num_kv_heads,
          .head_dim = config.head_dim,
          .hidden_size = config.hidden_size,
          .attention = AttentionOf(config),
          .num_parameters = weights.num_parameters,
          .weight_bytes = weights.size_bytes,
          .eos_tokens = config.eos_tokens,
          .fingerprint = MakeFingerprint(config, weights.digest, weights.format),
          .load_seconds = weights.load_seconds,
          .placement = PlacementOf(weights, backend),
          .split = weights.split,
          .long_rope = LongRopeOf(config)};
}

// What runs the first layers of a split model.
struct HostPart {
  HostPart(const DecoderConfig& config, Backend& backend)
      : layers(config, backend, /*first_layer=*/0), hidden(backend, config.hidden_size) {}

  LayerRunner layers;
  ScratchRows hidden;
};

SplitKvStore& AsSplit(KvStore& store) {
  auto* const split = dynamic_cast<SplitKvStore*>(&store);
  KVRELAY_CHECK(split != nullptr);
  return *split;
}

class Decoder final : public Model {
 public:
  Decoder(DecoderConfig config, DecoderWeights weights, Backend& backend)
      : config_(std::move(config)), weights_(std::move(weights)), backend_(backend) {
    if (first_layer_ > 0) host_.emplace(config_, *weights_.split.host);
  }

  const ModelInfo& info() const override { return info_; }

  void Reserve(const PassLimits& limits) override {
    hidden_.Get(limits.num_rows);
    normalized_.Get(limits.num_sequences);
    logits_.Get(limits.num_sequences);
    Embed(std::vector<Token>(kMaxEmbeddedTokens));
    // So that the buffer which embeddings reach the host through need not grow either.
    if (host_ && !weights_.has_inputs_on_host) backend_.Download(hidden_.Get(limits.num_rows));
    layers_.Reserve(limits);
    backend_.Reserve(limits);
    limits_ = limits;
  }

  void Record(KvStore& store) override {
    recordings_.clear();
    recorded_store_ = &store;
    Batch batch(store.geometry().page_size);
    const int32_t zero[] = {0};
    while (limits_ &&
           std::ssize(recordings_) < std::min(limits_->num_sequences, kMaxRecordedRows)) {
      batch.Add(/*tokens=*/zero, /*num_past=*/0, /*pages=*/zero, /*wants_logits=*/true);
      const PagedBatch paged = batch.paged();
      layers_.attention().Plan(paged, OwnPart(store));
      const Rows hidden = hidden_.Get(std::ssize(batch.tokens()));
      recordings_.push_back(
          backend_.Record([&] { RunLayers(hidden, batch.logit_rows(), [](int) {}); }));
      backend_.Finish();
    }
  }

  Rows Forward(const Batch& batch, KvStore& store,
               absl::FunctionRef<void(int layer)> on_layer_stored) override {
    const int num_rows = std::ssize(batch.tokens()), num_logits = std::ssize(batch.logit_rows());
    if (num_rows == 0) return {};
    KVRELAY_CHECK(!limits_ ||
                  (num_rows <= limits_->num_rows && num_logits <= limits_->num_sequences));
    const PagedBatch paged = batch.paged();
    layers_.attention().Plan(paged, OwnPart(store));
    const Rows hidden = host_ ? RunHostLayers(batch, AsSplit(store).front(), on_layer_stored)
                              : Inputs(batch, hidden_);

    const bool is_decode =
        num_logits == num_rows &&
        (std::ssize(paged.kv_last_page_len) == num_rows || !paged.hidden.empty());
    const bool replays = is_decode && &store == recorded_store_ &&
                         num_rows <= std::ssize(recordings_) && recordings_[num_rows - 1];
    if (!backend_.accelerator()) {
      RunLayers(hidden, batch.logit_rows(), on_layer_stored);
    } else if (replays) {
      recordings_[num_rows - 1]->Replay();
      backend_.Finish();
      for (int layer = first_layer_; layer < config_.num_layers; ++layer) on_layer_stored(layer);
    } else {
      // The host runs far ahead of the device, so it queues the whole pass and then follows it.
      RunLayers(hidden, batch.logit_rows(), [](int) {});
      for (int layer = first_layer_; layer < config_.num_layers; ++layer) {
        layers_.AwaitStored(layer);
        on_layer_stored(layer);
      }
      backend_.Finish();
    }
    return num_logits > 0 ? logits_.Get(num_logits) : Rows{};
  }

  std::unique_ptr<Sampler> CreateSampler() override {
    return backend_.CreateSampler(config_.vocab_size);
  }

  std::span<const float> Download(Rows logits) override { return backend_.Download(logits); }

  std::span<const float> Embed(std::span<const Token> tokens) override {
    if (tokens.empty()) return {};
    return input_backend_.Download(LookUp(tokens, embedded_));
  }

 private:
  KvStore& OwnPart(KvStore& store) const { return host_ ? AsSplit(store).back() : store; }

  // Returns the residual stream after them, in the memory of `backend_`.
  Rows RunHostLayers(const Batch& batch, KvStore& store,
                     absl::FunctionRef<void(int layer)> on_layer_stored) {
    Backend& host = *weights_.split.host;
    const PagedBatch paged = batch.paged();
    host_->layers.attention().Plan(paged, store);
    const Rows hidden = host_->hidden.Get(std::ssize(batch.tokens()));
    if (weights_.has_inputs_on_host) {
      Inputs(batch, host_->hidden);
    } else {
      host.Write(backend_.Download(Inputs(batch, hidden_)), hidden.data);
    }
    for (int index = 0; index < first_layer_; ++index) {
      host_->layers.StoreKv(index, weights_.layers[index], hidden);
      on_layer_stored(index);
      host_->layers.Finish(index, weights_.layers[index], hidden);
    }
    const Rows onward = hidden_.Get(hidden.num_rows);
    backend_.Write(host.Download(hidden), onward.data);
    return onward;
  }

  // Runs those of `backend_`, and leaves the logits in `logits_`.
  void RunLayers(Rows hidden, std::span<const int32_t> logit_rows,
                 absl::FunctionRef<void(int layer)> on_layer_stored) {
    for (int index = first_layer_; index < config_.num_layers; ++index) {
      const LayerWeights& layer = weights_.layers[index];
      layers_.StoreKv(index, layer, hidden);
      on_layer_stored(index);
      if (index < config_.num_layers - 1) {
        layers_.Finish(index, layer, hidden);
      } else if (!logit_rows.empty()) {  // the rest of the last layer feeds nothing but the logits
        RunHead(layers_.Finish(index, layer, hidden, logit_rows));
      }
    }
  }

  void RunHead(Rows hidden) {
    const Linear head{weights_.head ? *weights_.head : *weights_.token_embedding,
                      DataOrNull(weights_.head_bias)};
    const Rows logits = logits_.Get(hidden.num_rows);
    backend_.NormalizeAndMatMul(weights_.final_norm.View(config_), hidden,
                                normalized_.Get(hidden.num_rows), head, logits);
    if (config_.logit_cap > 0) backend_.SoftCap(static_cast<float>(config_.logit_cap), logits);
  }

  Rows LookUp(std::span<const Token> tokens, ScratchRows& scratch) {
    const Rows rows = scratch.Get(static_cast<int>(tokens.size()));
    KVRELAY_CHECK(AllBelow(tokens, config_.vocab_size));
    input_backend_.Embed(*weights_.token_embedding, tokens, WriteMode::kOverwrite, rows);
    if (config_.scale_embeddings) {
      input_backend_.Scale(static_cast<float>(std::sqrt(config_.hidden_size)), rows,
                           WriteMode::kOverwrite, rows);
    }
    return rows;
  }

  // `scratch` is of `input_backend_`.
  Rows Inputs(const Batch& batch, ScratchRows& scratch) {
    const Rows hidden = LookUp(batch.tokens(), scratch);
    std::span<const float> given = batch.embeddings();
    for (const int32_t row : batch.embedded_rows()) {
      input_backend_.Write(given.first(hidden.num_cols), hidden.row(row));
      given = given.subspan(hidden.num_cols);
    }
    if (weights_.position_embedding) {
      const std::span<const int32_t> positions = batch.paged().positions;
      KVRELAY_CHECK(AllBelow(positions, config_.max_context));
      input_backend_.Embed(*weights_.position_embedding, positions, WriteMode::kAdd, hidden);
    }
    return hidden;
  }

  const DecoderConfig config_;
  const DecoderWeights weights_;
  Backend& backend_;  // has the head, and the layers from `first_layer_` on
  Backend& input_backend_ = weights_.has_inputs_on_host ? *weights_.split.host : backend_;
  const int first_layer_ = weights_.split.num_host_layers;
  const ModelInfo info_ = InfoOf(config_, weights_, backend_);
  LayerRunner layers_{config_, backend_, first_layer_};
  std::optional<HostPart> host_;

  ScratchRows hidden_{backend_, config_.hidden_size};
  ScratchRows normalized_{backend_, config_.hidden_size};  // the head's input
  ScratchRows logits_{backend_, config_.vocab_size};
  ScratchRows embedded_{input_backend_, config_.hidden_size};  // Embed()'s; the others stay put

  std::optional<PassLimits> limits_;
  const KvStore* recorded_store_ = nullptr;
  std::vector<std::unique_ptr<Graph>> recordings_;  // [sequences - 1] of decode steps
};

}  // namespace

std::unique_ptr<Model> CreateDecoder(DecoderConfig config, DecoderWeights weights,
                                     Backend& backend) {
  return std::make_unique<Decoder>(std::move(config), std::move(weights), backend);
}

}  // namespace kvrelay
