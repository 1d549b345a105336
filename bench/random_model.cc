#include "bench/random_model.h"

#include <map>

#include "common/model/decoder.h"
#include "kernels/mix.h"

namespace kvrelay {
namespace {

DecoderConfig Completed(DecoderConfig config) {
  config.model_type = "llama";
  config.norm_epsilon = 1e-5;
  config.gated_mlp = true;
  config.rope = Rope{.theta = 500000};
  config.windows.resize(config.num_layers);
  return config;
}

// Matrices of one shape have the same values, each in memory of its own.
class WeightMaker {
 public:
  WeightMaker(Backend& backend, DecoderWeights& weights) : backend_(backend), weights_(weights) {}

  std::unique_ptr<Matrix> MakeMatrix(int num_rows, int num_cols) {
    std::vector<std::byte>& bytes = made_[{num_rows, num_cols}];
    if (bytes.empty()) bytes = Noise(int64_t{num_rows} * num_cols);
    const HostMatrix parts[] = {{bytes.data(), DType::kBF16, num_rows, num_cols}};
    std::unique_ptr<Matrix> matrix = weights_.format == WeightFormat::kAsStored
                                         ? backend_.PackMatrix(parts)
                                         : PackQuantized(parts);
    weights_.num_parameters += int64_t{num_rows} * num_cols;
    weights_.size_bytes += matrix->size_bytes();
    return matrix;
  }

  NormWeights MakeNorm(int size) { return {size, backend_.Upload(std::vector<float>(size, 1))}; }

 private:
  // Of either sign, and of about 0.01.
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
    QuantizedMatrix shape = QuantizedShape(parts, weights_.format);
    std::vector<std::byte>& bytes = quantized_[{shape.num_rows, shape.num_cols}];
    if (bytes.empty()) {
      bytes.resize(shape.size_bytes());
      Quantize(parts, weights_.format, bytes.data());
    }
    shape.data = bytes.data();
    return backend_.PackQuantized(shape);
  }

  Backend& backend_;
  DecoderWeights& weights_;
  std::map<std::pair<int, int>, std::vector<std::byte>> made_, quantized_;
};

}  // namespace

DecoderConfig LargeShape() {
  return Completed({.vocab_size = 128256,
                    .hidden_size = 4096,
                    .mlp_size = 14336,
                    .num_layers = 32,
                    .num_heads = 32,
                    .num_kv_heads = 8,
                    .head_dim = 128,
                    .max_context = 8192});
}

DecoderConfig TinyShape() {
  return Completed({.vocab_size = 1000,
                    .hidden_size = 64,
                    .mlp_size = 96,
                    .num_layers = 2,
                    .num_heads = 2,
                    .num_kv_heads = 1,
                    .head_dim = 64,
                    .max_context = 128});
}

std::unique_ptr<Model> CreateRandomModel(const DecoderConfig& config, WeightFormat format,
                                         Backend& backend) {
  DecoderWeights weights{.format = format};
  WeightMaker maker(backend, weights);
  const int hidden = config.hidden_size;
  weights.token_embedding = maker.MakeMatrix(config.vocab_size, hidden);
  weights.head = maker.MakeMatrix(config.vocab_size, hidden);
  weights.final_norm = maker.MakeNorm(hidden);
  for (int layer = 0; layer < config.num_layers; ++layer) {
    weights.layers.push_back(
        {.attention_norm = maker.MakeNorm(hidden),
         .qkv = {maker.MakeMatrix(config.query_size() + 2 * config.key_size(), hidden)},
         .attention_out = {maker.MakeMatrix(hidden, config.query_size())},
         .mlp_norm = maker.MakeNorm(hidden),
         .mlp_in = {maker.MakeMatrix(2 * config.mlp_size, hidden)},
         .mlp_out = {maker.MakeMatrix(hidden, config.mlp_size)}});
  }
  return CreateDecoder(config, std::move(weights), backend);
}

}  // namespace kvrelay
