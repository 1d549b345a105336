#include "common/model/decoder.h"

#include <algorithm>
#include <cmath>

#include "common/base/check.h"
#include "common/model/fingerprint.h"

namespace kvrelay {
namespace {

// Device memory for activations of one width, which grows on demand and is then reused.
class Scratch {
 public:
  Scratch(Backend& backend, int num_cols) : backend_(backend), num_cols_(num_cols) {}

  // The contents are unspecified.
  Rows Get(int num_rows) {
    if (num_rows > capacity_) {
      const int capacity = std::max(num_rows, capacity_ + capacity_ / 2);
      capacity_ = 0;
      buffer_.reset();  // first, so that the device never holds both
      buffer_ = backend_.Allocate(int64_t{capacity} * num_cols_);
      capacity_ = capacity;
    }
    return {buffer_->data(), num_rows, num_cols_, num_cols_};
  }

 private:
  Backend& backend_;
  int num_cols_;
  int capacity_ = 0;  // rows
  std::unique_ptr<Buffer> buffer_;
};

const float* DataOrNull(const std::unique_ptr<Buffer>& buffer) {
  return buffer ? buffer->data() : nullptr;
}

bool AllBelow(std::span<const int32_t> ids, int limit) {
  return std::ranges::all_of(ids, [limit](int32_t id) { return id >= 0 && id < limit; });
}

AttentionSpec AttentionOf(const DecoderConfig& config) {
  AttentionSpec spec{config.num_heads, config.num_kv_heads, config.head_dim};
  spec.score_scale = config.scale_scores ? static_cast<float>(1 / std::sqrt(config.head_dim)) : 1;
  if (config.rope) {
    spec.rope_frequencies = RopeFrequencies(*config.rope, config.head_dim);
    spec.rope_magnitude = static_cast<float>(config.rope->magnitude);
    spec.rope_exact_from = config.max_context;
  }
  return spec;
}

ModelInfo InfoOf(const DecoderConfig& config, const DecoderWeights& weights) {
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
          .fingerprint = MakeFingerprint(config, weights.digest, weights.format)};
}

class Decoder final : public Model {
 public:
  Decoder(DecoderConfig config, DecoderWeights weights, Backend& backend)
      : config_(std::move(config)), weights_(std::move(weights)), backend_(backend) {}

  const ModelInfo& info() const override { return info_; }

  std::span<const float> Forward(const Batch& batch, KvStore& store,
                                 absl::FunctionRef<void(int layer)> on_layer_stored) override {
    if (batch.tokens().empty()) return {};
    const PagedBatch paged = batch.paged();
    attention_->Plan(paged, store);
    Rows hidden = Inputs(batch);

    for (int index = 0; index < config_.num_layers; ++index) {
      const LayerWeights& layer = weights_.layers[index];
      const Rows qkv = ProjectQkv(layer, hidden);
      attention_->RotateAndStore(index, qkv);
      on_layer_stored(index);

      // From here on, the last layer feeds nothing but the logits.
      const bool is_last = index == config_.num_layers - 1;
      if (is_last && batch.logit_rows().empty()) return {};
      Rows attended = attended_.Get(hidden.num_rows);
      attention_->Attend(index, config_.windows[index], Queries(qkv), attended);
      if (is_last) {
        hidden = KeepRows(hidden, batch.logit_rows());
        attended = KeepRows(attended, batch.logit_rows());
      }
      Apply(layer.attention_out, attended, WriteMode::kAdd, hidden);
      AddMlp(layer, hidden);
    }
    return Logits(hidden);
  }

  std::span<const float> Embed(std::span<const Token> tokens) override {
    return tokens.empty() ? std::span<const float>() : backend_.Download(LookUp(tokens));
  }

 private:
  Rows LookUp(std::span<const Token> tokens) {
    const Rows hidden = hidden_.Get(static_cast<int>(tokens.size()));
    KVRELAY_CHECK(AllBelow(tokens, config_.vocab_size));
    backend_.Embed(*weights_.token_embedding, tokens, WriteMode::kOverwrite, hidden);
    return hidden;
  }

  Rows Inputs(const Batch& batch) {
    const Rows hidden = LookUp(batch.tokens());
    if (const std::span<const int32_t> rows = batch.embedded_rows(); !rows.empty()) {
      const std::unique_ptr<Buffer> buffer = backend_.Upload(batch.embeddings());
      const Rows given{buffer->data(), static_cast<int>(rows.size()), hidden.num_cols,
                       hidden.num_cols};
      for (int32_t i = 0; i < given.num_rows; ++i) {
        backend_.SelectRows(given, {&i, 1}, {hidden.row(rows[i]), 1, hidden.num_cols});
      }
    }
    if (weights_.position_embedding) {
      const std::span<const int32_t> positions = batch.paged().positions;
      KVRELAY_CHECK(AllBelow(positions, config_.max_context));
      backend_.Embed(*weights_.position_embedding, positions, WriteMode::kAdd, hidden);
    }
    return hidden;
  }

  Rows ProjectQkv(const LayerWeights& layer, Rows hidden) {
    const Rows qkv = qkv_.Get(hidden.num_rows);
    Apply(layer.qkv, Normalized(layer.attention_norm, hidden), WriteMode::kOverwrite, qkv);
    if (config_.qk_norm) {
      backend_.Normalize(NormOf(layer.query_norm), Queries(qkv), Queries(qkv));
      backend_.Normalize(NormOf(layer.key_norm), Keys(qkv), Keys(qkv));
    }
    return qkv;
  }

  void AddMlp(const LayerWeights& layer, Rows hidden) {
    const Rows wide = mlp_.Get(hidden.num_rows);
    Apply(layer.mlp_in, Normalized(layer.mlp_norm, hidden), WriteMode::kOverwrite, wide);
    const int size = config_.mlp_size;
    const Rows activated = wide.Columns(0, size);
    backend_.Activate(config_.activation, activated,
                      config_.gated_mlp ? wide.Columns(size, size) : Rows{});
    Apply(layer.mlp_out, activated, WriteMode::kAdd, hidden);
  }

  std::span<const float> Logits(Rows hidden) {
    const Matrix& head = weights_.head ? *weights_.head : *weights_.token_embedding;
    const Rows logits = logits_.Get(hidden.num_rows);
    backend_.MatMul(Normalized(weights_.final_norm, hidden), head, nullptr, WriteMode::kOverwrite,
                    logits);
    return backend_.Download(logits);
  }

  // Moves the rows at the ascending `indices` to the front.
  Rows KeepRows(Rows x, std::span<const int32_t> indices) {
    const Rows kept{x.data, static_cast<int>(indices.size()), x.num_cols, x.stride};
    if (kept.num_rows < x.num_rows) backend_.SelectRows(x, indices, kept);
    return kept;
  }

  // Valid until the next call.
  Rows Normalized(const NormWeights& norm, Rows hidden) {
    const Rows out = normalized_.Get(hidden.num_rows);
    backend_.Normalize(NormOf(norm), hidden, out);
    return out;
  }

  void Apply(const LinearWeights& linear, Rows x, WriteMode mode, Rows out) {
    backend_.MatMul(x, *linear.matrix, DataOrNull(linear.bias), mode, out);
  }

  Norm NormOf(const NormWeights& norm) const {
    return {config_.norm, static_cast<float>(config_.norm_epsilon), norm.size, norm.weight->data(),
            DataOrNull(norm.bias)};
  }

  Rows Queries(Rows qkv) const { return qkv.Columns(0, config_.query_size()); }
  Rows Keys(Rows qkv) const { return qkv.Columns(config_.query_size(), config_.key_size()); }

  const DecoderConfig config_;
  const DecoderWeights weights_;
  Backend& backend_;
  const ModelInfo info_ = InfoOf(config_, weights_);
  const std::unique_ptr<Attention> attention_ = backend_.CreateAttention(info_.attention);

  Scratch hidden_{backend_, config_.hidden_size};
  Scratch normalized_{backend_, config_.hidden_size};
  Scratch qkv_{backend_, weights_.layers[0].qkv.matrix->num_rows()};
  Scratch attended_{backend_, config_.query_size()};
  Scratch mlp_{backend_, weights_.layers[0].mlp_in.matrix->num_rows()};
  Scratch logits_{backend_, config_.vocab_size};
};

}  // namespace

std::unique_ptr<Model> CreateDecoder(DecoderConfig config, DecoderWeights weights,
                                     Backend& backend) {
  return std::make_unique<Decoder>(std::move(config), std::move(weights), backend);
}

}  // namespace kvrelay
