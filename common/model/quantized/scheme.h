// How a checkpoint in the format of transformers says that it is quantised.
#pragma once

#include <absl/status/statusor.h>

#include <vector>

#include "common/base/model_files.h"

namespace kvrelay {

// Only what the tensors cannot tell. Each module's bits and groups follow from its own shapes,
// because a config may override them for any module, by patterns of names.
struct QuantizationScheme {
  enum class Method {
    kNone,  // There may still be FP8 tensors, as in ModelOpt's checkpoints.
    kAwq,
    kGptq,
    kGptqV2,  // Its zero points are not stored less one.
    kCompressedTensors,
    kFp8,
    kMxfp4,
  };

  // Which modules with FP8 weights are declared to take FP8 inputs too.
  enum class Fp8Inputs {
    kNone,
    kStatic,  // Those that store a scale for their inputs.
    kAll,
  };

  Method method = Method::kNone;
  Fp8Inputs fp8_inputs = Fp8Inputs::kNone;
  // What the config says of every quantised module. Tensors that contradict it are refused.
  bool is_symmetric = false;
  bool is_asymmetric = false;
  bool has_act_order = false;
  // The numbers of inputs, and of outputs, that the config says share a scale. They settle the size
  // of a group where the last one is short.
  std::vector<int> group_sizes;
  std::vector<int> block_heights;
};

// Reads config.json's quantization_config, and ModelOpt's hf_quant_config.json. Whatever is not
// supported is refused by name.
absl::StatusOr<QuantizationScheme> ReadQuantizationScheme(const ModelFiles& files);

}  // namespace kvrelay
