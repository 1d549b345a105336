#pragma once

#include <map>
#include <string>
#include <string_view>

#include "common/format/fingerprint.h"
#include "common/model/config.h"
#include "common/model/weight_source.h"
#include "kernels/quantized.h"

namespace kvrelay {

// A digest of named tensors that does not depend on the order in which they are added.
class WeightsDigest {
 public:
  // `bytes` are all the rows of the tensor.
  void Add(const std::string& name, const TensorInfo& info, std::string_view bytes);
  void Merge(WeightsDigest other) { lines_.merge(other.lines_); }

  // SHA-256 over each tensor's name, type, shape and XXH3-128. The fast hash keeps up with the
  // disk. It tells checkpoints apart, but is no defence against a forged one.
  std::string Hex() const;

 private:
  std::map<std::string, std::string> lines_;
};

// A format with the version of its quantiser, such as "int8-v1", or "none".
std::string QuantizerName(WeightFormat format);

// Stored KV carries this text, so it must never change for a model that already loads.
// `calibrated_digest` is a digest of the calibrated matrices, if the model has any.
Fingerprint MakeFingerprint(const DecoderConfig& config, const WeightsDigest& weights,
                            WeightFormat format, std::string_view calibrated_digest = "");

}  // namespace kvrelay
