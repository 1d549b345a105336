#pragma once

#include <map>
#include <string>

#include "common/format/safetensors.h"
#include "common/model/config.h"
#include "common/model/model.h"

namespace kvrelay {

// A digest of named tensors that does not depend on the order in which they are added.
class WeightsDigest {
 public:
  // Reads all of the tensor's bytes.
  void Add(const std::string& name, const Tensor& tensor);
  void Merge(WeightsDigest other) { lines_.merge(other.lines_); }

  // SHA-256 over each tensor's name, type, shape and XXH3-128. The fast hash keeps up with the
  // disk. It tells checkpoints apart, but is no defence against a forged one.
  std::string Hex() const;

 private:
  std::map<std::string, std::string> lines_;
};

Fingerprint MakeFingerprint(const DecoderConfig& config, const WeightsDigest& weights,
                            WeightFormat format);

}  // namespace kvrelay
