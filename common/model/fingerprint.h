#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "common/format/fingerprint.h"
#include "common/model/config.h"
#include "common/model/weight_source.h"
#include "kernels/quantize.h"

namespace kvrelay {

// A digest of named tensors that does not depend on the order in which they are added.
class WeightsDigest {
 public:
  // `pieces` are all the bytes that are stored for the tensor.
  void Add(const std::string& name, const TensorInfo& info,
           std::span<const std::string_view> pieces);
  void Merge(WeightsDigest other);

  // The names of the quantised tensors' encodings, such as "Q4_K+Q6_K". Empty if there are none.
  std::string QuantizedEncodings() const;

  // SHA-256 over each tensor's name, type, shape and XXH3-128. The fast hash keeps up with the
  // disk. It tells checkpoints apart, but is no defence against a forged one.
  std::string Hex() const;

 private:
  std::map<std::string, std::string> lines_;
  std::set<std::string> quantized_encodings_;
};

// A format with the version of its quantiser, such as "int8-v1", or "none".
std::string QuantizerName(WeightFormat format);

// Stored KV carries this text, so it must never change for a model that already loads.
// `calibrated_digest` is a digest of the calibrated matrices, if the model has any.
Fingerprint MakeFingerprint(const DecoderConfig& config, const WeightsDigest& weights,
                            WeightFormat format, std::string_view calibrated_digest = "");

}  // namespace kvrelay
