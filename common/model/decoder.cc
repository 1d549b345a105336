#include "common/model/decoder.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "common/base/check.h"
#include "common/base/status.h"
#include "common/model/split_expert_mixer.h"

namespace kvrelay {
namespace {

bool AllBelow(std::span<const int32_t> ids, int limit) {
  return std::ranges::all_of(ids, [limit](int32_t id) { return id >= 0 && id < limit; });
}

void ScaleInPlace(Backend& backend, double factor, Rows x) {
  if (factor != 1) backend.Run(ScaleOp{static_cast<float>(factor), x, WriteMode::kOverwrite, x});
}

std::unique_ptr<Buffer> OnesForValueNorms(const DecoderConfig& config, Backend& backend) {
  int size = 0;
  for (const LayerConfig& layer : config.layers) {
    if (layer.attention.normalizes_values) size = std::max(size, layer.attention.head_dim);
  }
  return size == 0 ? nullptr : backend.Upload(std::vector<float>(size, 1));
}

}  // namespace

// The tables are loaded first, while the least memory is in use: they are the largest tensors, and
// each is in memory twice for a moment.
Decoder::Decoder(DecoderConfig config, WeightPlan& plan) : config_(std::move(config)) {
  if (config_.rank.index == 0) PlanTablesAndHead(plan);
  for (int index = 0; index < config_.num_layers(); ++index) {
    plan.BeginPart(index, Cat(config_.names.layers, ".", index, "."));
    layers_.emplace_back(config_, index, plan);
    if (!config_.layers[index].attention.kv_source) last_keeping_layer_ = index;
  }
}

void Decoder::PlanTablesAndHead(WeightPlan& plan) {
  using Kind = WeightRequest::Kind;
  const ModuleNames& names = config_.names;
  const int vocab_size = config_.vocab_size;
  const auto add_table = [&](Kind kind, const std::string& module, int num_rows,
                             std::unique_ptr<Matrix>& table) {
    plan.Add({kind, {{module + ".weight", {num_rows, config_.hidden_size}}}, &table});
  };

  plan.BeginPart(config_.tied_head ? kOutputOwner : kInputOwner);
  add_table(Kind::kTokenTable, names.token_embedding, vocab_size, token_embedding_);
  if (config_.ropes.empty()) {
    add_table(Kind::kPositionTable, names.position_embedding, config_.max_context,
              position_embedding_);
  }
  if (config_.layer_inputs.size > 0) layer_inputs_.emplace(config_, plan);

  plan.BeginPart(kOutputOwner);
  if (!config_.tied_head) add_table(Kind::kTokenTable, names.head, vocab_size, head_);
  if (config_.head_bias) {
    plan.Add({.tensors = {{names.head + ".bias", {vocab_size}}}, .vector = &head_bias_});
  }
  final_norm_.emplace(config_.norm, names.final_norm, config_.hidden_size, plan);
}

void Decoder::EmbedTokens(Backend& backend, std::span<const Token> tokens, Rows out,
                          const Token* lookup) const {
  KVRELAY_CHECK(lookup != nullptr || AllBelow(tokens, config_.vocab_size));
  backend.Run(EmbedOp{token_embedding_.get(), tokens, WriteMode::kOverwrite, out, lookup});
  if (config_.scale_embeddings) ScaleInPlace(backend, std::sqrt(config_.hidden_size), out);
}

void Decoder::EmbedBatch(Backend& backend, const Batch& batch, Rows stream) const {
  const Rows hidden = stream.Columns(0, config_.hidden_size);
  EmbedTokens(backend, batch.tokens(), hidden, batch.token_lookup());
  std::span<const float> given = batch.embeddings();
  for (const int32_t row : batch.embedded_rows()) {
    backend.Write(given.first(hidden.num_cols), hidden.Slice(row, 1));
    given = given.subspan(hidden.num_cols);
  }
  ScaleInPlace(backend, config_.input_scale, hidden);
  if (position_embedding_) {
    const std::span<const int32_t> positions = batch.paged().positions;
    KVRELAY_CHECK(AllBelow(positions, config_.max_context));
    backend.Run(EmbedOp{position_embedding_.get(), positions, WriteMode::kAdd, hidden});
  }
  if (layer_inputs_) {
    KVRELAY_CHECK(batch.embedded_rows().empty());
    layer_inputs_->Make(backend, batch, hidden,
                        stream.Columns(hidden.num_cols, stream.num_cols - hidden.num_cols));
  }
}

Workspace Decoder::CreateWorkspace(Backend& backend, int first_layer, int end_layer, Backend* host,
                                   int num_host_expert_layers, Collectives* collectives) const {
  const auto sinks_of = [&](int layer) { return layers_[layer].mixer().DownloadSinks(backend); };
  std::vector<ExpertLayer> experts;
  for (int index = first_layer; index < end_layer; ++index) {
    experts.push_back(layers_[index].DescribeExperts());
  }
  return {backend,
          first_layer,
          end_layer,
          CacheKernels(config_, backend, first_layer, end_layer, sinks_of),
          num_host_expert_layers > 0
              ? CreateSplitExpertMixer(backend, *host, experts, num_host_expert_layers)
              : backend.CreateExpertMixer(experts),
          OnesForValueNorms(config_, backend),
          collectives};
}

void Decoder::Reserve(Workspace& workspace, const PassLimits& limits) const {
  for (int index = workspace.first_layer; index < workspace.end_layer; ++index) {
    layers_[index].Reserve(workspace, limits.num_rows);
  }
  workspace.caches.Reserve(limits);
  workspace.experts->Reserve(limits.num_rows);
}

void Decoder::RunLayers(Workspace& workspace, LayerRange layers, Rows stream,
                        std::span<const int32_t> logit_rows, Rows logits,
                        absl::FunctionRef<void(int layer)> on_layer_stored) const {
  const int end = std::min(layers.end, workspace.end_layer);
  // What follows the last write to the cache feeds nothing but the logits.
  const bool stops_early = logit_rows.empty() && end == config_.num_layers();
  for (int index = std::max(layers.begin, workspace.first_layer); index < end; ++index) {
    const DecoderLayer& layer = layers_[index];
    if (!stops_early || index <= last_keeping_layer_) layer.Store(workspace, stream);
    on_layer_stored(index);
    if (stops_early && index >= last_keeping_layer_) continue;
    const bool is_last = index == config_.num_layers() - 1;
    const Rows hidden = layer.Finish(workspace, stream, is_last ? logit_rows : logit_rows.first(0));
    if (is_last && config_.rank.index == 0) RunHead(workspace, hidden, logits);
  }
}

void Decoder::RunWholeLayers(Workspace& workspace, Rows stream) const {
  for (int index = workspace.first_layer; index < workspace.end_layer; ++index) {
    layers_[index].Store(workspace, stream);
    layers_[index].Finish(workspace, stream);
  }
}

void Decoder::RunHead(Workspace& workspace, Rows hidden, Rows logits) const {
  const Rows normalized = workspace.normalized.Get(hidden.num_rows, hidden.num_cols);
  const MatMulOp product{.x = normalized,
                         .weights = head_ ? head_.get() : token_embedding_.get(),
                         .bias = VectorOrAbsent(head_bias_, config_.vocab_size),
                         .out = logits};
  workspace.backend.RunFused(final_norm_->Apply(hidden, normalized), product);
  ScaleInPlace(workspace.backend, config_.logit_scale, logits);
  if (config_.logit_cap > 0) {
    workspace.backend.Run(SoftCapOp{static_cast<float>(config_.logit_cap), logits});
  }
}

}  // namespace kvrelay
