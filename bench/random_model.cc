#include "bench/random_model.h"

#include <map>

#include "common/model/fingerprint.h"
#include "common/runtime/placed_decoder.h"
#include "kernels/mix.h"

namespace kvrelay {
namespace {

// Completes `config` with `num_layers` Llama layers. Each product gets a single stacked matrix.
DecoderConfig WithLlamaLayers(DecoderConfig config, int num_layers, AttentionConfig attention,
                              int mlp_size) {
  config.model_type = "llama";
  config.names = {.qkv = {"qkv"}, .mlp_in = {"gate_up"}};
  config.norm.epsilon = 1e-5;
  config.ropes = {Rope{.theta = 500000}};
  config.layers.assign(
      num_layers, {.attention = attention, .feed_forward = {.size = mlp_size, .is_gated = true}});
  return config;
}

// A large matrix repeats its first rows, so that only those have to be made and quantised.
class NoiseMatrices {
 public:
  NoiseMatrices(Backend& backend, WeightFormat format) : backend_(backend), format_(format) {}

  std::unique_ptr<Matrix> Make(int num_rows, int num_cols) {
    const int period = num_rows % kPeriodRows == 0 ? kPeriodRows : num_rows;
    const std::vector<std::byte> noise = Noise(int64_t{period} * num_cols);
    const std::vector<HostMatrix> parts(num_rows / period,
                                        {noise.data(), DType::kBF16, period, num_cols});
    return format_ == WeightFormat::kAsStored ? backend_.PackMatrix(parts) : PackQuantized(parts);
  }

 private:
  static constexpr int kPeriodRows = 256;

  // Values in bf16 of either sign, whose magnitude is about 0.01.
  static std::vector<std::byte> Noise(int64_t count) {
    std::vector<std::byte> bytes(2 * count);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t bits = Mix(i);
      bytes[2 * i] = static_cast<std::byte>(bits & 0x7F);
      bytes[2 * i + 1] = static_cast<std::byte>((bits & 0x80) | 0x3C);
    }
    return bytes;
  }

  std::unique_ptr<Matrix> PackQuantized(std::span<const HostMatrix> parts) {
    QuantizedMatrix shape = QuantizedShape(parts, format_);
    std::vector<std::byte>& bytes = quantized_[{shape.num_rows, shape.num_cols}];
    if (bytes.empty()) {
      std::vector<std::byte> first(shape.size_bytes() / parts.size());
      Quantize(parts.first(1), format_, first.data());
      for (size_t i = 0; i < parts.size(); ++i)
        bytes.insert(bytes.end(), first.begin(), first.end());
    }
    shape.data = bytes.data();
    return backend_.PackQuantized(shape);
  }

  Backend& backend_;
  const WeightFormat format_;
  std::map<std::pair<int, int>, std::vector<std::byte>> quantized_;
};

}  // namespace

DecoderConfig LargeShape() {
  return WithLlamaLayers({.vocab_size = 128256, .hidden_size = 4096, .max_context = 8192},
                         /*num_layers=*/32, {.num_heads = 32, .num_kv_heads = 8, .head_dim = 128},
                         /*mlp_size=*/14336);
}

DecoderConfig TinyShape() {
  return WithLlamaLayers({.vocab_size = 1000, .hidden_size = 64, .max_context = 128},
                         /*num_layers=*/2, {.num_heads = 2, .num_kv_heads = 1, .head_dim = 64},
                         /*mlp_size=*/96);
}

std::unique_ptr<Model> CreateRandomModel(const DecoderConfig& config, WeightFormat format,
                                         Backend& backend) {
  WeightPlan plan;
  LoadedDecoder loaded{.decoder = std::make_unique<Decoder>(config, plan),
                       .sizes = ModelSizes(config.num_layers()),
                       .fingerprint = MakeFingerprint(config, {}, format)};
  NoiseMatrices matrices(backend, format);
  for (const WeightRequest& request : plan.requests()) {
    const Shape& shape = request.tensors.front().shape;
    if (request.vector != nullptr) {
      *request.vector = backend.Upload(std::vector<float>(shape[0], 1));
      continue;
    }
    *request.matrix = matrices.Make(static_cast<int>(shape[0]), static_cast<int>(shape[1]));
    loaded.num_parameters += shape[0] * shape[1];
    loaded.sizes.Add(request.owner, request.is_expert, (*request.matrix)->size_bytes());
  }
  return PlaceDecoder(std::move(loaded), backend);
}

}  // namespace kvrelay
