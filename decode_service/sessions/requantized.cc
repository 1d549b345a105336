#include "decode_service/sessions/requantized.h"

#include "common/base/log.h"

namespace kvrelay {

std::string WeightFormatOf(const Fingerprint& fingerprint) {
  return fingerprint.quantization.substr(0, fingerprint.quantization.find('-'));
}

Fingerprint WithOurQuantizer(Fingerprint stored, const Fingerprint& ours) {
  if (WeightFormatOf(stored) == WeightFormatOf(ours)) stored.quantization = ours.quantization;
  return stored;
}

void WarnOfKeptKv(const std::string& what, const Fingerprint& stored, const Fingerprint& ours) {
  LogWarning(what, " has KV from ", stored.quantization, " weights, and the worker has ",
             ours.quantization,
             "; the KV is kept because tokens cannot rebuild it, so answers may differ slightly");
}

}  // namespace kvrelay
