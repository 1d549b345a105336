#include "common/model/quantized/scheme.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <initializer_list>
#include <string>

#include "common/base/status.h"
#include "common/model/settings.h"
#include "kernels/block_encoding.h"

namespace kvrelay {
namespace {

using Method = QuantizationScheme::Method;
using Fp8Inputs = QuantizationScheme::Fp8Inputs;

constexpr std::string_view kSchemeKey = "quantization_config";
constexpr std::string_view kOlderSchemeKey = "compression_config";  // Of compressed-tensors.
constexpr std::string_view kModelOptFile = "hf_quant_config.json";

// Returns the value in lower case. If the key is absent, that is the first of the supported ones.
std::string Require(Settings& settings, std::string_view key,
                    std::initializer_list<std::string> supported) {
  std::string value = absl::AsciiStrToLower(settings.Text(key, *supported.begin()));
  if (std::ranges::count(supported, value) == 0) {
    settings.RefuseUnsupported(key, Cat("only ", absl::StrJoin(supported, ", "),
                                        supported.size() > 1 ? " are" : " is", " supported"));
  }
  return value;
}

void RequireBits(Settings& settings, std::string_view key, bool allows_four, bool allows_eight) {
  const int bits = settings.Int(key, allows_four ? 4 : 8);
  if ((bits == 4 && allows_four) || (bits == 8 && allows_eight)) return;
  settings.RefuseUnsupported(key,
                             Cat("this scheme is supported only with ",
                                 !allows_four ? "8" : (allows_eight ? "4 or 8" : "4"), " bits"));
}

void AddGroupSize(Settings& settings, std::string_view key, int size, QuantizationScheme& scheme) {
  if (size <= 0) return;  // A whole row.
  if (size % kBlockInputs != 0) {
    settings.RefuseUnsupported(key,
                               Cat("a scale must span a multiple of ", kBlockInputs, " inputs"));
  }
  scheme.group_sizes.push_back(size);
}

void ReadGroupSize(Settings& settings, QuantizationScheme& scheme) {
  AddGroupSize(settings, "group_size", settings.Int("group_size", -1, -1), scheme);
}

void ReadBlockSize(Settings& settings, std::string_view key, QuantizationScheme& scheme) {
  if (!settings.Has(key)) return;
  const std::vector<int> sizes = settings.Ints(key);
  if (sizes.size() != 2 || sizes[0] < 1 || sizes[1] < 1) {
    return settings.Refuse(key, "it must be two positive integers");
  }
  scheme.block_heights.push_back(sizes[0]);
  AddGroupSize(settings, key, sizes[1], scheme);
}

void ReadAwq(Settings& settings, QuantizationScheme& scheme) {
  scheme.method = Method::kAwq;
  RequireBits(settings, "bits", /*allows_four=*/true, /*allows_eight=*/false);
  ReadGroupSize(settings, scheme);
  for (const char* key : {"version", "format", "checkpoint_format"})
    Require(settings, key, {"gemm"});
  if (settings.IsText("backend", "llm-awq")) {
    settings.RefuseUnsupported("backend", "only the packing of AutoAWQ is supported");
  }
  if (!settings.Flag("zero_point", true)) {
    settings.RefuseUnsupported("zero_point", "AWQ is supported only with zero points");
  }
}

void ReadGptq(Settings& settings, QuantizationScheme& scheme) {
  const char* const format_key = settings.Has("checkpoint_format") ? "checkpoint_format" : "format";
  const bool is_v2 = Require(settings, format_key, {"gptq", "gptq_v2"}) == "gptq_v2";
  scheme.method = is_v2 ? Method::kGptqV2 : Method::kGptq;
  RequireBits(settings, "bits", /*allows_four=*/true, /*allows_eight=*/true);
  ReadGroupSize(settings, scheme);
  Require(settings, "pack_dtype", {"int32"});
  if (settings.Flag("is_marlin_format", false)) {
    settings.RefuseUnsupported("is_marlin_format", "only the packing of GPTQ is supported");
  }
  for (const char* key : {"rotation", "adapter"}) {
    if (settings.Has(key)) settings.RefuseUnsupported(key, "only null is supported");
  }
  scheme.is_symmetric = settings.Flag("sym", false);
  scheme.has_act_order = settings.Flag("desc_act", false);
  Settings overrides = settings.Section("dynamic");
  for (const std::string& pattern : overrides.Keys()) {
    if (pattern.starts_with("-:")) continue;  // It leaves modules unquantised.
    Settings own = overrides.Section(pattern);
    RequireBits(own, "bits", /*allows_four=*/true, /*allows_eight=*/true);
    ReadGroupSize(own, scheme);
    scheme.is_symmetric &= own.Flag("sym", true);
    scheme.has_act_order &= own.Flag("desc_act", true);
  }
}

void RequireCompressedFormat(Settings& settings) {
  Require(
      settings, "format",
      {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"});
}

bool HasFp8Inputs(Settings& group) {
  Settings inputs = group.Section("input_activations");
  return inputs.IsText("type", "float") && inputs.Int("num_bits", 8) == 8;
}

void ReadCompressedTensors(Settings& settings, QuantizationScheme& scheme) {
  scheme.method = Method::kCompressedTensors;
  Settings groups = settings.Section("config_groups");
  // A checkpoint that only has scales for its KV cache calls its format dense.
  if (!groups.Keys().empty()) RequireCompressedFormat(settings);
  Settings sparsity = settings.Section("sparsity_config");
  Require(sparsity, "format", {"dense"});
  if (!settings.Section("transform_config").Keys().empty()) {
    settings.RefuseUnsupported("transform_config", "rotated weights are not supported");
  }
  scheme.is_asymmetric = scheme.has_act_order = !groups.Keys().empty();
  if (!groups.Keys().empty()) scheme.fp8_inputs = Fp8Inputs::kAll;
  for (const std::string& name : groups.Keys()) {
    Settings group = groups.Section(name);
    RequireCompressedFormat(group);
    Settings weights = group.Section("weights");
    const bool is_int = Require(weights, "type", {"int", "float"}) == "int";
    RequireBits(weights, "num_bits", /*allows_four=*/is_int, /*allows_eight=*/true);
    Require(weights, "strategy", {"tensor", "channel", "group", "block"});
    if (weights.Text("scale_dtype", "").ends_with("uint8")) {
      weights.RefuseUnsupported("scale_dtype", "the scales must be floats of 16 or 32 bits");
    }
    // Modules are not matched with their groups, so one weight-only group decides for all.
    if (!is_int && !HasFp8Inputs(group)) scheme.fp8_inputs = Fp8Inputs::kNone;
    scheme.is_asymmetric &= !weights.Flag("symmetric", true);
    scheme.has_act_order &= weights.IsText("actorder", "group");
    ReadGroupSize(weights, scheme);
    ReadBlockSize(weights, "block_structure", scheme);
  }
}

void ReadFp8(Settings& settings, QuantizationScheme& scheme) {
  scheme.method = Method::kFp8;
  Require(settings, "fmt", {"e4m3"});
  const std::string algorithm =
      Require(settings, "quant_algo", {"fp8", "fp8_per_channel_per_token"});
  ReadBlockSize(settings, "weight_block_size", scheme);
  // FBGEMM has no weight-only form.
  if (settings.IsText("activation_scheme", "dynamic") ||
      settings.IsText("quant_method", "fbgemm_fp8") || algorithm == "fp8_per_channel_per_token") {
    scheme.fp8_inputs = Fp8Inputs::kAll;
  } else if (settings.IsText("activation_scheme", "static") || settings.Has("quant_algo")) {
    scheme.fp8_inputs = Fp8Inputs::kStatic;
  }
}

void ReadMethod(Settings settings, QuantizationScheme& scheme) {
  if (!settings.Has("quant_method")) {
    return settings.RefuseUnsupported(
        "quant_method", "it must name the scheme; MLX's and EXL2's are not supported");
  }
  const std::string method =
      Require(settings, "quant_method",
              {"awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8", "modelopt", "mxfp4"});
  if (method == "awq") return ReadAwq(settings, scheme);
  if (method == "gptq") return ReadGptq(settings, scheme);
  if (method == "compressed-tensors") return ReadCompressedTensors(settings, scheme);
  if (method != "mxfp4") return ReadFp8(settings, scheme);
  scheme.method = Method::kMxfp4;
}

}  // namespace

absl::StatusOr<QuantizationScheme> ReadQuantizationScheme(const ModelFiles& files) {
  KVRELAY_ASSIGN_OR_RETURN(Settings config, Settings::Open(files, "config.json"));
  if (config.Has("quantization")) {
    config.RefuseUnsupported("quantization",
                             "MLX's quantised checkpoints are not supported; use a GGUF one");
  }
  QuantizationScheme scheme;
  Settings owner = config.Has(kSchemeKey) ? config : config.Section("text_config");
  if (owner.Has(kSchemeKey)) {
    ReadMethod(owner.Section(kSchemeKey), scheme);
  } else if (config.Has(kOlderSchemeKey)) {
    ReadMethod(config.Section(kOlderSchemeKey), scheme);
  }
  KVRELAY_RETURN_IF_ERROR(config.status());
  if (scheme.method != Method::kNone || !files.Has(kModelOptFile)) return scheme;

  KVRELAY_ASSIGN_OR_RETURN(Settings model_opt, Settings::Open(files, kModelOptFile));
  Settings quantization = model_opt.Section("quantization");
  ReadFp8(quantization, scheme);
  KVRELAY_RETURN_IF_ERROR(model_opt.status());
  return scheme;
}

}  // namespace kvrelay
