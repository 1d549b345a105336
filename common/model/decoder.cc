#include "common/model/decoder.h"

#include <algorithm>
#include <cmath>

#include "common/base/check.h"
#include "common/model/fingerprint.h"

namespace kvrelay {
namespace {

// A larger step takes so long that launching its ops one by one costs nothing.
constexpr int kMaxRecordedRows = 128;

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
    spec.ropes = {{RopeFrequencies(*config.rope, config.head_dim),
                   static_cast<float>(config.rope->magnitude), config.max_context}};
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

  void Reserve(const PassLimits& limits) override {
    for (Scratch* scratch : {&hidden_, &normalized_, &qkv_, &attended_, &mlp_}) {
      scratch->Get(limits.num_rows);
    }
    logits_.Get(limits.num_sequences);
    Embed(std::vector<Token>(kMaxEmbeddedTokens));
    attention_->Reserve(limits);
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
      attention_->Plan(paged, store);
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
    attention_->Plan(paged, store);
    const Rows hidden = Inputs(batch);

    const bool is_decode = num_logits == num_rows && std::ssize(paged.kv_last_page_len) == num_rows;
    const bool replays = is_decode && &store == recorded_store_ &&
                         num_rows <= std::ssize(recordings_) && recordings_[num_rows - 1];
    if (!backend_.accelerator()) {
      RunLayers(hidden, batch.logit_rows(), on_layer_stored);
    } else if (replays) {
      recordings_[num_rows - 1]->Replay();
      backend_.Finish();
      for (int layer = 0; layer < config_.num_layers; ++layer) on_layer_stored(layer);
    } else {
      // The host runs far ahead of the device, so it queues the whole pass and then follows it.
      RunLayers(hidden, batch.logit_rows(), [](int) {});
      for (int layer = 0; layer < config_.num_layers; ++layer) {
        attention_->AwaitStored(layer);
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
    return tokens.empty() ? std::span<const float>() : Download(LookUp(tokens, embedded_));
  }

 private:
  // Leaves the logits in `logits_`.
  void RunLayers(Rows hidden, std::span<const int32_t> logit_rows,
                 absl::FunctionRef<void(int layer)> on_layer_stored) {
    for (int index = 0; index < config_.num_layers; ++index) {
      const LayerWeights& layer = weights_.layers[index];
      const Rows qkv = ProjectQkv(layer, hidden);
      attention_->RotateAndStore(index, qkv);
      on_layer_stored(index);

      // From here on, the last layer feeds nothing but the logits.
      const bool is_last = index == config_.num_layers - 1;
      if (is_last && logit_rows.empty()) return;
      Rows attended = attended_.Get(hidden.num_rows);
      attention_->Attend(index, config_.windows[index], Queries(qkv), attended);
      if (is_last) {
        hidden = KeepRows(hidden, logit_rows);
        attended = KeepRows(attended, logit_rows);
      }
      const Linear out = LinearOf(layer.attention_out);
      backend_.MatMul(attended, out.weights, out.bias, WriteMode::kAdd, hidden);
      AddMlp(layer, hidden);
    }
    const Matrix& head = weights_.head ? *weights_.head : *weights_.token_embedding;
    Project(weights_.final_norm, hidden, {head}, logits_);
  }

  Rows LookUp(std::span<const Token> tokens, Scratch& scratch) {
    const Rows rows = scratch.Get(static_cast<int>(tokens.size()));
    KVRELAY_CHECK(AllBelow(tokens, config_.vocab_size));
    backend_.Embed(*weights_.token_embedding, tokens, WriteMode::kOverwrite, rows);
    return rows;
  }

  Rows Inputs(const Batch& batch) {
    const Rows hidden = LookUp(batch.tokens(), hidden_);
    std::span<const float> given = batch.embeddings();
    for (const int32_t row : batch.embedded_rows()) {
      backend_.Write(given.first(hidden.num_cols), hidden.row(row));
      given = given.subspan(hidden.num_cols);
    }
    if (weights_.position_embedding) {
      const std::span<const int32_t> positions = batch.paged().positions;
      KVRELAY_CHECK(AllBelow(positions, config_.max_context));
      backend_.Embed(*weights_.position_embedding, positions, WriteMode::kAdd, hidden);
    }
    return hidden;
  }

  Rows ProjectQkv(const LayerWeights& layer, Rows hidden) {
    const Rows qkv = Project(layer.attention_norm, hidden, LinearOf(layer.qkv), qkv_);
    if (config_.qk_norm) {
      backend_.Normalize(NormOf(layer.query_norm), Queries(qkv), Queries(qkv));
      backend_.Normalize(NormOf(layer.key_norm), Keys(qkv), Keys(qkv));
    }
    return qkv;
  }

  void AddMlp(const LayerWeights& layer, Rows hidden) {
    const Rows wide = Project(layer.mlp_norm, hidden, LinearOf(layer.mlp_in), mlp_);
    const int size = config_.mlp_size;
    backend_.ActivateAndMatMul(config_.activation, wide.Columns(0, size),
                               config_.gated_mlp ? wide.Columns(size, size) : Rows{},
                               LinearOf(layer.mlp_out), WriteMode::kAdd, hidden);
  }

  // Moves the rows at the ascending `indices` to the front.
  Rows KeepRows(Rows x, std::span<const int32_t> indices) {
    const Rows kept{x.data, static_cast<int>(indices.size()), x.num_cols, x.stride};
    if (kept.num_rows < x.num_rows) backend_.SelectRows(x, indices, kept);
    return kept;
  }

  Rows Project(const NormWeights& norm, Rows hidden, const Linear& linear, Scratch& scratch) {
    const Rows out = scratch.Get(hidden.num_rows);
    backend_.NormalizeAndMatMul(NormOf(norm), hidden, normalized_.Get(hidden.num_rows), linear,
                                out);
    return out;
  }

  static Linear LinearOf(const LinearWeights& linear) {
    return {*linear.matrix, DataOrNull(linear.bias)};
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
  Scratch embedded_{backend_, config_.hidden_size};  // for Embed(), as the others must stay put

  std::optional<PassLimits> limits_;
  const KvStore* recorded_store_ = nullptr;
  std::vector<std::unique_ptr<Recording>> recordings_;  // [sequences - 1] of decode steps
};

}  // namespace

std::unique_ptr<Model> CreateDecoder(DecoderConfig config, DecoderWeights weights,
                                     Backend& backend) {
  return std::make_unique<Decoder>(std::move(config), std::move(weights), backend);
}

}  // namespace kvrelay
