#include "common/model/quantized/find_modules.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/format/byte_reader.h"
#include "common/model/settings.h"
#include "kernels/expert_mixer.h"

namespace kvrelay {
namespace {

using Layout = PackedIntegers::Layout;
using Method = QuantizationScheme::Method;
using Modules = std::map<std::string, QuantizedModule>;

constexpr std::string_view kActivationScales[] = {
    ".input_scale",       ".input_zero_point", ".activation_scale", ".output_scale",
    ".output_zero_point", ".kv_scale",         ".k_scale",          ".v_scale",
    ".q_scale",           ".prob_scale",       ".k_zero_point",     ".v_zero_point",
    ".q_zero_point"};

// The size of each of `count` groups that cover `extent`, or 0 if nothing says.
int GroupSize(int extent, int64_t count, std::span<const int> stated_sizes) {
  if (count == 1) return extent;
  for (const int size : stated_sizes) {
    if (CeilDiv(extent, size) == count) return size;
  }
  return count > 0 && extent % count == 0 ? static_cast<int>(extent / count) : 0;
}

// Reads the tensors whose names start with `prefix`.
class ModuleReader {
 public:
  ModuleReader(const QuantizationScheme& scheme, std::map<std::string, Tensor>& tensors,
               std::string prefix)
      : scheme_(scheme), tensors_(tensors), prefix_(std::move(prefix)) {}

  // qweight [inputs][outputs / 8], qzeros [groups][outputs / 8], scales [groups][outputs]
  absl::StatusOr<QuantizedModule> Awq() {
    KVRELAY_ASSIGN_OR_RETURN(const Tensor weights, Take("qweight", "I32", {kAny, kAny}));
    KVRELAY_RETURN_IF_ERROR(Begin("awq", 4, 8 * weights.shape[1], weights.shape[0]));
    module_.weights = Packed(weights, Layout::kAwq);
    KVRELAY_RETURN_IF_ERROR(TakeGroupMajor(Layout::kAwq));
    return Finish();
  }

  // qweight [inputs in a word][outputs], qzeros [groups][outputs in a word], scales
  // [groups][outputs], and g_idx [inputs]
  absl::StatusOr<QuantizedModule> Gptq() {
    KVRELAY_ASSIGN_OR_RETURN(const Tensor weights, Take("qweight", "I32", {kAny, kAny}));
    const Shape zeros = Has("qzeros") ? tensors_.at(prefix_ + "qzeros").shape : Shape();
    const int bits = zeros.size() == 2 && zeros[1] == CeilDiv(weights.shape[1], 4) ? 8 : 4;
    const bool is_v2 = scheme_.method == Method::kGptqV2;
    KVRELAY_RETURN_IF_ERROR(
        Begin(is_v2 ? "gptq2" : "gptq", bits, weights.shape[1], weights.shape[0] * 32 / bits));
    module_.weights = Packed(weights, Layout::kRowsTransposed);
    KVRELAY_RETURN_IF_ERROR(TakeGroupMajor(Layout::kColumnsTransposed));
    module_.zero_points.is_less_one = !is_v2;
    KVRELAY_RETURN_IF_ERROR(TakeGroups("g_idx"));
    return Finish();
  }

  // weight_packed [outputs][inputs in a word], and weight_shape
  absl::StatusOr<QuantizedModule> PackedWeight() {
    KVRELAY_ASSIGN_OR_RETURN(const Tensor weights, Take("weight_packed", "I32", {kAny, kAny}));
    KVRELAY_ASSIGN_OR_RETURN(const Tensor shape, Take("weight_shape", "", {2}));
    const auto num_cols = static_cast<int64_t>(
        std::min<uint64_t>(LittleEndian(shape.bytes.substr(shape.bytes.size() / 2)), INT32_MAX));
    const int bits = weights.shape[1] == CeilDiv(num_cols, 8) ? 4 : 8;
    if (weights.shape[1] != CeilDiv(num_cols, 32 / bits)) {
      return Unimplemented("tensor ", prefix_, "weight_packed has ", weights.shape[1],
                           " words for ", num_cols, " inputs, which is neither 4 nor 8 bits each");
    }
    KVRELAY_RETURN_IF_ERROR(Begin("packed", bits, weights.shape[0], num_cols));
    module_.weights = Packed(weights, Layout::kRows);
    KVRELAY_RETURN_IF_ERROR(TakeOutputMajor());
    return Finish();
  }

  // weight [outputs][inputs], in I8 or F8_E4M3
  absl::StatusOr<QuantizedModule> ByteWeight() {
    KVRELAY_ASSIGN_OR_RETURN(const Tensor weights, Take("weight", "", {kAny, kAny}));
    KVRELAY_RETURN_IF_ERROR(Begin("scaled", 8, weights.shape[0], weights.shape[1]));
    if (weights.dtype != "I8") {
      module_.codes = Codes::kFp8;
      module_.allows_fp8_inputs = DeclaresFp8Inputs();
    }
    module_.weights = Packed(weights, Layout::kRows);
    KVRELAY_RETURN_IF_ERROR(TakeOutputMajor());
    return Finish();
  }

  // _blocks [experts][outputs][blocks][16], and _scales [experts][outputs][blocks]
  absl::Status AddMxfp4Experts(Modules& modules) {
    KVRELAY_ASSIGN_OR_RETURN(const Tensor blocks, Take("_blocks", "U8", {kAny, kAny, kAny, 16}));
    const Shape shape(blocks.shape.begin(), blocks.shape.end() - 1);
    KVRELAY_ASSIGN_OR_RETURN(const Tensor scales, Take("_scales", "U8", shape));
    if (shape[0] > Routing::kMaxExperts)
      return HasShape("_blocks", blocks, "that is too many experts");
    KVRELAY_RETURN_IF_ERROR(Begin("mx", 4, shape[1], shape[2] * kBlockInputs));
    module_.codes = Codes::kFp4;
    const size_t name_start = prefix_.rfind('.') + 1, count = shape[1] * shape[2];
    for (int64_t expert = 0; expert < shape[0]; ++expert) {
      module_.weights = {blocks.bytes.substr(expert * count * 16, count * 16), Layout::kRows, 4,
                         shape[2] * 16};
      module_.scales = {scales.bytes.substr(expert * count, count), ScaleType::kPowerOfTwo, 1,
                        kBlockInputs, shape[2]};
      modules[Cat(prefix_.substr(0, name_start), expert, ".", prefix_.substr(name_start),
                  ".weight")] = module_;
    }
    return absl::OkStatus();
  }

 private:
  static constexpr int64_t kAny = -1;

  bool Has(const std::string& name) const { return tensors_.contains(prefix_ + name); }

  bool DeclaresFp8Inputs() const {
    using Fp8Inputs = QuantizationScheme::Fp8Inputs;
    if (scheme_.fp8_inputs != Fp8Inputs::kStatic) return scheme_.fp8_inputs == Fp8Inputs::kAll;
    return Has("input_scale") || Has("activation_scale");
  }

  absl::Status HasShape(const std::string& name, const Tensor& tensor,
                        std::string_view fault) const {
    return InvalidArgument("tensor ", prefix_, name, " has the shape ", FormatShape(tensor.shape),
                           ", but ", fault);
  }

  absl::StatusOr<Tensor> Take(const std::string& name) {
    auto node = tensors_.extract(prefix_ + name);
    if (node) return std::move(node.mapped());
    return InvalidArgument("tensor ", prefix_, name,
                           " is missing, but its quantised module needs it");
  }

  // An empty `dtype` allows any.
  absl::StatusOr<Tensor> Take(const std::string& name, std::string_view dtype, const Shape& shape) {
    KVRELAY_ASSIGN_OR_RETURN(Tensor tensor, Take(name));
    if (!dtype.empty() && tensor.dtype != dtype) {
      return Unimplemented("tensor ", prefix_, name, " is stored as ", tensor.dtype, ", and only ",
                           dtype, " is supported there");
    }
    const auto fits = [](int64_t extent, int64_t wanted) {
      return wanted == kAny ? extent > 0 : extent == wanted;
    };
    if (std::ranges::equal(tensor.shape, shape, fits)) return tensor;
    return HasShape(name, tensor,
                    std::ranges::count(shape, kAny) > 0
                        ? Cat("it needs ", shape.size(), " dimensions, and none empty")
                        : Cat("the rest of its module implies ", FormatShape(shape)));
  }

  absl::Status Begin(std::string scheme, int bits, int64_t num_rows, int64_t num_cols) {
    if (num_cols < 1 || std::max(num_rows, num_cols) > Settings::kMaxInt) {
      return InvalidArgument("the module ", prefix_, " claims the shape ",
                             FormatShape({num_rows, num_cols}), ", which is empty or too large");
    }
    bits_ = bits;
    module_ = {std::move(scheme), bits == 4 ? Codes::kInt4 : Codes::kInt8,
               static_cast<int>(num_rows), static_cast<int>(num_cols)};
    return absl::OkStatus();
  }

  PackedIntegers Packed(const Tensor& tensor, Layout layout) const {
    const bool is_bytes = tensor.dtype != "I32";
    const int64_t num_stored_rows = tensor.shape.empty() ? 1 : tensor.shape[0];
    return {tensor.bytes, layout, is_bytes ? 8 : bits_, std::ssize(tensor.bytes) / num_stored_rows,
            /*is_signed=*/is_bytes};
  }

  // Sets the scales to `tensor`, which has this many of them along the outputs and the inputs.
  absl::Status SetScales(const std::string& name, const Tensor& tensor, int64_t num_bands,
                         int64_t num_groups) {
    const std::optional<DType> dtype = tensor.FloatType();
    if (!dtype) {
      return Unimplemented("tensor ", prefix_, name, " is stored as ", tensor.dtype,
                           ", and scales must be BF16, F16 or F32");
    }
    ScaleGrid& grid = module_.scales;
    grid = {tensor.bytes, *dtype == DType::kF32 ? ScaleType::kF32 : ScaleType::kF16,
            GroupSize(module_.num_rows, num_bands, scheme_.block_heights),
            GroupSize(module_.num_cols, num_groups, scheme_.group_sizes), num_groups};
    if (*dtype == DType::kBF16) grid.type = ScaleType::kBF16;
    num_bands_ = num_bands;
    num_groups_ = num_groups;
    if (grid.height == 0 || grid.width == 0) {
      return HasShape(name, tensor,
                      Cat("that does not divide weights of ",
                          FormatShape({module_.num_rows, module_.num_cols}), " into groups"));
    }
    if (num_groups == 1 || grid.width % kBlockInputs == 0) return absl::OkStatus();
    return Unimplemented("tensor ", prefix_, name, " has a scale for every ", grid.width,
                         " inputs, and only multiples of ", kBlockInputs, " are supported");
  }

  // The scales and zero points of AWQ and GPTQ.
  absl::Status TakeGroupMajor(Layout layout) {
    KVRELAY_ASSIGN_OR_RETURN(const Tensor scales, Take("scales", "", {kAny, kAny}));
    if (scales.shape[1] != module_.num_rows) {
      return HasShape("scales", scales, Cat("its module has ", module_.num_rows, " outputs"));
    }
    KVRELAY_RETURN_IF_ERROR(SetScales("scales", scales, module_.num_rows, scales.shape[0]));
    module_.scales.row_stride = 1;
    module_.scales.group_stride = module_.num_rows;
    const Shape shape = {num_groups_, CeilDiv(module_.num_rows, 32 / bits_)};
    KVRELAY_ASSIGN_OR_RETURN(const Tensor zero_points, Take("qzeros", "I32", shape));
    module_.zero_points = Packed(zero_points, layout);
    return absl::OkStatus();
  }

  // Those of the other schemes: weight_scale [bands][groups], with trailing ones left out, and
  // perhaps weight_zero_point and weight_g_idx. Despite its name, weight_scale_inv multiplies too.
  absl::Status TakeOutputMajor() {
    const std::string name = Has("weight_scale_inv") ? "weight_scale_inv" : "weight_scale";
    KVRELAY_ASSIGN_OR_RETURN(const Tensor scales, Take(name));
    if (scales.shape.size() > 2) return HasShape(name, scales, "it needs at most 2 dimensions");
    Shape grid = scales.shape;
    grid.resize(2, 1);
    KVRELAY_RETURN_IF_ERROR(SetScales(name, scales, grid[0], grid[1]));
    KVRELAY_RETURN_IF_ERROR(TakeGroups("weight_g_idx"));

    const std::string zeros_name = "weight_zero_point";
    if (!Has(zeros_name))
      return scheme_.is_asymmetric ? Take(zeros_name).status() : absl::OkStatus();
    const Tensor& stored = tensors_.at(prefix_ + zeros_name);
    const bool is_packed = stored.dtype == "I32";
    if (module_.codes == Codes::kFp8) {
      const bool is_zero = stored.bytes.find_first_not_of('\0') == std::string_view::npos;
      if (is_zero) return Take(zeros_name).status();
      return Unimplemented("tensor ", prefix_, zeros_name, " is not zero, as FP8's must be");
    }
    const Shape shape = is_packed ? Shape{CeilDiv(grid[0], 32 / bits_), grid[1]} : scales.shape;
    KVRELAY_ASSIGN_OR_RETURN(const Tensor zero_points,
                             Take(zeros_name, is_packed ? "I32" : "I8", shape));
    module_.zero_points = Packed(zero_points, is_packed ? Layout::kColumns : Layout::kRows);
    return absl::OkStatus();
  }

  absl::Status TakeGroups(const std::string& name) {
    const bool is_needed = scheme_.has_act_order && num_groups_ > 1;
    if (!Has(name) && !is_needed) return absl::OkStatus();
    KVRELAY_ASSIGN_OR_RETURN(const Tensor groups, Take(name, "I32", {module_.num_cols}));
    // compressed-tensors fills it with -1 until it is used.
    const bool is_unused = groups.bytes.find_first_not_of('\xFF') == std::string_view::npos;
    if (is_unused && !is_needed) return absl::OkStatus();
    const int width = module_.scales.width;
    std::vector<int> counts(num_groups_);
    for (int input = 0; input < module_.num_cols; ++input) {
      const int64_t group = WordAt(groups.bytes, input);
      if (group < num_groups_ &&
          ++counts[group] <= std::min<int64_t>(width, module_.num_cols - group * width)) {
        continue;
      }
      return InvalidArgument("tensor ", prefix_, name, " does not put ", width,
                             " inputs in each of ", num_groups_, " groups");
    }
    module_.groups = groups.bytes;
    return absl::OkStatus();
  }

  // Symmetric schemes often store their constant zero points. Products are quicker without them.
  absl::StatusOr<QuantizedModule> Finish() {
    PackedIntegers& zero_points = module_.zero_points;
    const int middle = 1 << (zero_points.bits - 1);
    for (int64_t group = 0; group < num_groups_ && !zero_points.bytes.empty(); ++group) {
      for (int64_t band = 0; band < num_bands_; ++band) {
        if (zero_points.ZeroPoint(band, group) == middle) continue;
        if (!scheme_.is_symmetric) return module_;
        return InvalidArgument("tensor ", prefix_,
                               "qzeros is not symmetric, though config.json says "
                               "so; check its sym and its checkpoint_format");
      }
    }
    zero_points = {};
    return module_;
  }

  const QuantizationScheme& scheme_;
  std::map<std::string, Tensor>& tensors_;
  const std::string prefix_;
  QuantizedModule module_;
  int bits_ = 0;
  int64_t num_bands_ = 0;  // Of outputs that share scales.
  int64_t num_groups_ = 0;
};

// Adds the module whose weights are the tensor `name`, if it is one's.
absl::Status AddModuleOf(const std::string& name, const QuantizationScheme& scheme,
                         std::map<std::string, Tensor>& tensors, Modules& modules) {
  const Method method = scheme.method;
  if (method == Method::kMxfp4 && name.ends_with("_blocks")) {
    return ModuleReader(scheme, tensors, name.substr(0, name.rfind('_'))).AddMxfp4Experts(modules);
  }
  const std::string prefix = name.substr(0, name.rfind('.') + 1), last = name.substr(prefix.size());
  const std::string& dtype = tensors.at(name).dtype;
  absl::StatusOr<QuantizedModule> (ModuleReader::*read)() = nullptr;
  if (last == "qweight") {
    if (method == Method::kAwq) read = &ModuleReader::Awq;
    if (method == Method::kGptq || method == Method::kGptqV2) read = &ModuleReader::Gptq;
    if (read == nullptr) {
      return InvalidArgument("tensor ", name, " is quantised, but config.json has no ",
                             "quantization_config whose quant_method is awq or gptq; add the one "
                             "that these weights were made with");
    }
  }
  const bool is_compressed = method == Method::kCompressedTensors;
  if (last == "weight_packed" && is_compressed) read = &ModuleReader::PackedWeight;
  if (last == "weight" && (dtype == "F8_E4M3" || (dtype == "I8" && is_compressed))) {
    read = &ModuleReader::ByteWeight;
  }
  if (read == nullptr) return absl::OkStatus();
  ModuleReader reader(scheme, tensors, prefix);
  KVRELAY_ASSIGN_OR_RETURN(modules[prefix + "weight"], (reader.*read)());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Modules> TakeQuantizedModules(const QuantizationScheme& scheme,
                                             std::map<std::string, Tensor>& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  Modules modules;
  for (const std::string& name : names) {
    if (tensors.contains(name))
      KVRELAY_RETURN_IF_ERROR(AddModuleOf(name, scheme, tensors, modules));
  }
  for (const auto& [name, module] : modules) {
    if (tensors.contains(name)) return InvalidArgument("tensor ", name, " is also there quantised");
  }
  if (scheme.method == Method::kNone && modules.empty()) return modules;
  std::erase_if(tensors, [](const auto& entry) {
    return std::ranges::any_of(kActivationScales,
                               [&](std::string_view end) { return entry.first.ends_with(end); });
  });
  return modules;
}

}  // namespace kvrelay
