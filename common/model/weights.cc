#include "common/model/weights.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <numeric>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/model/weight_cache.h"
#include "kernels/f16_range.h"

namespace kvrelay {
namespace {

// A tensor that the decoder needs.
struct Part {
  std::string name;  // without the optional prefix
  Shape shape;
  const Tensor* tensor = nullptr;  // once it is found
};

// What a load belongs to, where that is not a layer.
constexpr int kInputs = -1;
constexpr int kOutputs = -2;

// Parts to stack into either a matrix or a vector.
struct Load {
  std::vector<Part> parts;
  std::unique_ptr<Matrix>* matrix = nullptr;
  std::unique_ptr<Buffer>* vector = nullptr;
  float offset = 0;  // added to a vector
  bool transposed = false;
  WeightFormat format = WeightFormat::kAsStored;
  int owner = kOutputs;
};

using TensorsByName = std::map<std::string, const Tensor*>;

// Lists the loads that fill a DecoderWeights.
class Planner {
 public:
  Planner(const DecoderConfig& config, WeightFormat format)
      : config_(config), names_(config.names), format_(format) {}

  // The tables come first: they are the largest tensors, and each is in memory twice for a moment.
  std::vector<Load> Plan(bool separate_head, DecoderWeights& weights) && {
    const WeightFormat table_format =
        format_ == WeightFormat::kInt4 ? WeightFormat::kInt8 : format_;
    AddTable(names_.token_embedding, config_.vocab_size, table_format, weights.token_embedding);
    if (!config_.rope) {
      AddTable(names_.position_embedding, config_.max_context, WeightFormat::kAsStored,
               weights.position_embedding);
    }
    Assign(separate_head ? kInputs : kOutputs);
    if (separate_head) AddTable(names_.head, config_.vocab_size, table_format, weights.head);
    if (config_.head_bias) {
      loads_.push_back(
          {.parts = {Bias(names_.head, config_.vocab_size)}, .vector = &weights.head_bias});
    }
    AddNorm(names_.final_norm, config_.hidden_size, weights.final_norm);
    Assign(kOutputs);
    weights.layers.resize(config_.num_layers);
    for (int i = 0; i < config_.num_layers; ++i) {
      scope_ = Cat(names_.layers, ".", i, ".");
      AddLayer(weights.layers[i]);
      Assign(i);
    }
    return std::move(loads_);
  }

 private:
  // Gives the loads since the last call their owner.
  void Assign(int owner) {
    while (num_assigned_ < loads_.size()) loads_[num_assigned_++].owner = owner;
  }

  void AddLayer(LayerWeights& layer) {
    const int hidden = config_.hidden_size;
    const int queries = config_.query_size();
    const int keys = config_.key_size();
    AddNorm(names_.attention_norm, hidden, layer.attention_norm);
    AddLinear(names_.qkv, {queries, keys, keys}, hidden, config_.qkv_bias, layer.qkv);
    AddHeadNorm(names_.query_norm, config_.num_heads, layer.query_norm);
    AddHeadNorm(names_.key_norm, config_.num_kv_heads, layer.key_norm);
    AddLinear({names_.attention_out}, {hidden}, queries, config_.attention_out_bias,
              layer.attention_out);
    if (config_.block != Block::kParallel) AddNorm(names_.mlp_norm, hidden, layer.mlp_norm);
    AddLinear(names_.mlp_in, std::vector<int>(config_.gated_mlp ? 2 : 1, config_.mlp_size), hidden,
              config_.mlp_bias, layer.mlp_in);
    AddLinear({names_.mlp_out}, {hidden}, config_.mlp_size, config_.mlp_bias, layer.mlp_out);
    if (config_.block == Block::kSandwich) {
      AddNorm(names_.attention_out_norm, hidden, layer.attention_out_norm);
      AddNorm(names_.mlp_out_norm, hidden, layer.mlp_out_norm);
    }
  }

  void AddTable(const std::string& module, int num_rows, WeightFormat format,
                std::unique_ptr<Matrix>& table) {
    loads_.push_back({.parts = {Weight(module, {num_rows, config_.hidden_size})},
                      .matrix = &table,
                      .format = format});
  }

  void AddNorm(const std::string& module, int size, NormWeights& norm) {
    norm.size = size;
    loads_.push_back(
        {.parts = {Weight(module, {size})}, .vector = &norm.weight, .offset = config_.norm_offset});
    if (config_.norm == NormKind::kLayer) {
      loads_.push_back({.parts = {Bias(module, size)}, .vector = &norm.bias});
    }
  }

  void AddHeadNorm(const std::string& module, int num_heads, NormWeights& norm) {
    if (config_.qk_norm == HeadNorm::kShared) AddNorm(module, config_.head_dim, norm);
    if (config_.qk_norm != HeadNorm::kPerHead) return;
    norm.size = config_.head_dim;
    norm.per_group = true;
    Load load{.vector = &norm.weight, .offset = config_.norm_offset};
    for (int head = 0; head < num_heads; ++head) {
      load.parts.push_back(Weight(Cat(module, ".", head), {norm.size}));
    }
    loads_.push_back(std::move(load));
  }

  // There is a module for each group of `outputs`, or one for all of them.
  void AddLinear(const std::vector<std::string>& modules, std::vector<int> outputs, int inputs,
                 bool has_bias, LinearWeights& linear) {
    if (modules.size() == 1) outputs = {std::accumulate(outputs.begin(), outputs.end(), 0)};
    Load matrix{.matrix = &linear.matrix, .transposed = names_.transposed, .format = format_};
    Load bias{.vector = &linear.bias};
    for (size_t i = 0; i < modules.size(); ++i) {
      const Shape shape = names_.transposed ? Shape{inputs, outputs[i]} : Shape{outputs[i], inputs};
      matrix.parts.push_back(Weight(modules[i], shape));
      bias.parts.push_back(Bias(modules[i], outputs[i]));
    }
    loads_.push_back(std::move(matrix));
    if (has_bias) loads_.push_back(std::move(bias));
  }

  Part Weight(const std::string& module, const Shape& shape) const {
    return {Cat(scope_, module, ".weight"), shape};
  }
  Part Bias(const std::string& module, int size) const {
    return {Cat(scope_, module, ".bias"), {size}};
  }

  const DecoderConfig& config_;
  const ModuleNames& names_;
  const WeightFormat format_;
  std::string scope_;  // the name of the layer at hand
  std::vector<Load> loads_;
  size_t num_assigned_ = 0;
};

std::string WithoutPrefix(const std::string& name, const ModuleNames& names) {
  for (const std::string& prefix : names.optional_prefixes) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

bool IsDecoderWeight(const std::string& name, const ModuleNames& names) {
  const auto ends_name = [&](const std::string& ending) { return name.ends_with(ending); };
  const auto begins_name = [&](const std::string& start) { return name.starts_with(start); };
  return std::ranges::none_of(names.buffers, ends_name) &&
         std::ranges::none_of(names.other_towers, begins_name);
}

// The decoder's tensors in a checkpoint, by their names without the optional prefix.
absl::StatusOr<TensorsByName> FindWeights(const Checkpoint& checkpoint, const ModuleNames& names) {
  TensorsByName tensors;
  std::map<std::string, std::string> full_names;
  for (const auto& [full_name, tensor] : checkpoint.tensors()) {
    const std::string name = WithoutPrefix(full_name, names);
    if (!IsDecoderWeight(name, names)) continue;
    if (const auto [first, is_new] = full_names.emplace(name, full_name); !is_new) {
      return InvalidArgument("there are two tensors for one weight: ", full_name, " and ",
                             first->second);
    }
    tensors.emplace(name, &tensor);
  }
  return tensors;
}

// Tied weights may be saved under either name, or under both. Leaves only the embedding and
// returns true, unless the two differ: then transformers keeps them apart, and so do we.
bool TieHead(const ModuleNames& names, TensorsByName& tensors) {
  const auto head = tensors.find(names.head + ".weight");
  if (head == tensors.end()) return true;
  const auto embedding = tensors.emplace(names.token_embedding + ".weight", head->second).first;
  if (*embedding->second != *head->second) return false;
  tensors.erase(head);
  return true;
}

absl::StatusOr<const Tensor*> Take(const Part& part, TensorsByName& tensors) {
  const auto found = tensors.extract(part.name);
  if (!found) return InvalidArgument("tensor ", part.name, " is missing, but config.json needs it");
  const Tensor* tensor = found.mapped();
  if (!tensor->FloatType()) {
    return Unimplemented("tensor ", part.name, " is stored as ", tensor->dtype,
                         "; use a checkpoint in BF16, F16 or F32 that is not quantised");
  }
  if (tensor->shape != part.shape) {
    return InvalidArgument("tensor ", part.name, " has the shape ", FormatShape(tensor->shape),
                           ", but config.json implies ", FormatShape(part.shape));
  }
  return tensor;
}

// Gives each part its tensor, and each tensor its part.
absl::Status Match(TensorsByName tensors, std::vector<Load>& loads) {
  for (Load& load : loads) {
    for (Part& part : load.parts) {
      KVRELAY_ASSIGN_OR_RETURN(part.tensor, Take(part, tensors));
    }
  }
  if (tensors.empty()) return absl::OkStatus();
  const std::string others = tensors.size() == 1 ? "" : Cat(" and ", tensors.size() - 1, " more");
  return InvalidArgument("tensor ", tensors.begin()->first, others,
                         " would be left unused; config.json does not describe these weights");
}

// The loads that fill `weights`, each with its tensors.
absl::StatusOr<std::vector<Load>> PlanLoads(const DecoderConfig& config,
                                            const Checkpoint& checkpoint, DecoderWeights& weights) {
  KVRELAY_ASSIGN_OR_RETURN(TensorsByName tensors, FindWeights(checkpoint, config.names));
  const bool tied = config.tied_head && TieHead(config.names, tensors);
  std::vector<Load> loads = Planner(config, weights.format).Plan(/*separate_head=*/!tied, weights);
  KVRELAY_RETURN_IF_ERROR(Match(std::move(tensors), loads));
  return loads;
}

std::vector<HostMatrix> MatricesOf(const Load& load) {
  std::vector<HostMatrix> matrices;
  for (const Part& part : load.parts) {
    matrices.push_back({.data = part.tensor->bytes.data(),
                        .dtype = *part.tensor->FloatType(),
                        .num_rows = static_cast<int>(part.shape[load.transposed ? 1 : 0]),
                        .num_cols = static_cast<int>(part.shape[load.transposed ? 0 : 1]),
                        .transposed = load.transposed});
  }
  return matrices;
}

int64_t SizeBytesOf(const Load& load) {
  if (load.format != WeightFormat::kAsStored) {
    return QuantizedShape(MatricesOf(load), load.format).size_bytes();
  }
  const DType first = *load.parts[0].tensor->FloatType();
  int64_t num_elements = 0;
  bool is_widened = load.vector != nullptr;
  for (const Part& part : load.parts) {
    num_elements += part.tensor->bytes.size() / SizeOf(*part.tensor->FloatType());
    is_widened |= part.tensor->FloatType() != first;
  }
  return num_elements * SizeOf(is_widened ? DType::kF32 : first);
}

// Whether f16 held the scale of every block. A scale at its very limit counts as beyond it.
bool AreScalesInRange(const QuantizedMatrix& matrix) {
  for (int64_t offset = 0; offset < matrix.size_bytes(); offset += BlockBytes(matrix.format)) {
    float scales[kBlockOutputs];
    Convert(matrix.data + offset, DType::kF16, scales, DType::kF32, kBlockOutputs);
    if (!std::ranges::all_of(scales, [](float scale) { return std::abs(scale) < kLargestF16; })) {
      return false;
    }
  }
  return true;
}

absl::StatusOr<std::unique_ptr<Matrix>> PackMatrix(const Load& load, const WeightsDigest& digest,
                                                   const Checkpoint& checkpoint, WeightCache& cache,
                                                   Backend& backend) {
  const std::vector<HostMatrix> matrices = MatricesOf(load);
  if (load.format == WeightFormat::kAsStored) return backend.PackMatrix(matrices);

  QuantizedMatrix quantized = QuantizedShape(matrices, load.format);
  std::vector<std::byte> bytes(quantized.size_bytes());
  const std::string name = Cat(digest.Hex(), ".", NameOf(load.format), "-v", kQuantizerVersion);
  KVRELAY_RETURN_IF_ERROR(cache.Get(name, bytes, [&] {
    Quantize(matrices, load.format, bytes.data());
    // Otherwise the cache could keep new weights under the digest of the old, for every later
    // start.
    return checkpoint.CheckUnchanged();
  }));
  quantized.data = bytes.data();
  if (!AreScalesInRange(quantized)) {
    return Error(absl::StatusCode::kOutOfRange, "cannot quantise ", load.parts[0].name,
                 load.parts.size() > 1 ? " and the tensors stacked with it" : "",
                 ": a weight is not finite, or too large for the f16 scales of ",
                 NameOf(load.format), "; leave out --weights");
  }
  return backend.PackQuantized(quantized);
}

std::vector<float> JoinVectors(const Load& load) {
  std::vector<float> values;
  for (const Part& part : load.parts) {
    const size_t first = values.size();
    values.resize(first + part.shape[0]);
    Convert(part.tensor->bytes.data(), *part.tensor->FloatType(), &values[first], DType::kF32,
            part.shape[0]);
  }
  if (load.offset != 0) {
    for (float& value : values) value += load.offset;
  }
  return values;
}

absl::Status Perform(const Load& load, const Checkpoint& checkpoint, WeightCache& cache,
                     Backend& backend, DecoderWeights& weights) {
  WeightsDigest digest;
  for (const Part& part : load.parts) {
    digest.Add(part.name, *part.tensor);
    weights.num_parameters += part.tensor->bytes.size() / SizeOf(*part.tensor->FloatType());
  }
  if (load.matrix) {
    KVRELAY_ASSIGN_OR_RETURN(*load.matrix, PackMatrix(load, digest, checkpoint, cache, backend));
    weights.size_bytes += (*load.matrix)->size_bytes();
  } else {
    const std::vector<float> values = JoinVectors(load);
    *load.vector = backend.Upload(values);
    weights.size_bytes += values.size() * sizeof(float);
  }
  weights.digest.Merge(std::move(digest));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<DecoderWeights> LoadWeights(const DecoderConfig& config,
                                           const Checkpoint& checkpoint, Backend& backend,
                                           const LoadOptions& options, const LayerSplit& split) {
  const TimePoint start = Clock::now();
  DecoderWeights weights{.split = split, .format = options.weights};
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Load> loads, PlanLoads(config, checkpoint, weights));
  WeightCache cache(options.cache_folder);
  for (const Load& load : loads) {
    const bool is_on_host =
        load.owner != kOutputs && std::max(load.owner, 0) < split.num_host_layers;
    Backend& target = is_on_host ? *split.host : backend;
    const int64_t bytes_before = weights.size_bytes;
    try {
      KVRELAY_RETURN_IF_ERROR(Perform(load, checkpoint, cache, target, weights));
    } catch (const std::bad_alloc&) {
      return DoesNotFit(target);
    }
    if (is_on_host) weights.host_bytes += weights.size_bytes - bytes_before;
    weights.has_inputs_on_host |= is_on_host && load.owner == kInputs;
    checkpoint.ReleasePages();
  }
  KVRELAY_RETURN_IF_ERROR(checkpoint.CheckUnchanged());
  if (config.tied_head && weights.head) {
    LogWarning("tie_word_embeddings is set, but ", config.names.head, " differs from ",
               config.names.token_embedding, "; using both");
  }
  weights.load_seconds = ToSeconds(Clock::now() - start);
  return weights;
}

absl::StatusOr<ModelSizes> MeasureWeights(const DecoderConfig& config, const Checkpoint& checkpoint,
                                          WeightFormat format) {
  DecoderWeights unfilled{.format = format};
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Load> loads, PlanLoads(config, checkpoint, unfilled));
  ModelSizes sizes{.layer_bytes = std::vector<int64_t>(config.num_layers)};
  for (const Load& load : loads) {
    int64_t& tables = load.owner == kInputs ? sizes.input_bytes : sizes.output_bytes;
    (load.owner < 0 ? tables : sizes.layer_bytes[load.owner]) += SizeBytesOf(load);
  }
  return sizes;
}

absl::Status DoesNotFit(Backend& backend) {
  return Error(absl::StatusCode::kResourceExhausted, "the model does not fit in the memory of ",
               backend.name(), "; free some, or use --weights or ",
               backend.accelerator() ? "--gpu-memory" : "--offload-dir");
}

}  // namespace kvrelay
