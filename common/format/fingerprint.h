#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace kvrelay {

// Everything about a model that determines its KV. Each field is readable text, so that a mismatch
// explains itself, and is the same however the checkpoint is sharded or its config is spelled.
struct Fingerprint {
  std::string architecture;  // with the options that change the arithmetic
  std::string shapes;
  std::string rope;
  std::string weights;  // a hex digest of their contents
  std::string quantization;

  bool operator==(const Fingerprint&) const = default;
};

inline constexpr std::pair<const char*, std::string Fingerprint::*> kFingerprintFields[] = {
    {"architecture", &Fingerprint::architecture},
    {"shapes", &Fingerprint::shapes},
    {"rope", &Fingerprint::rope},
    {"weights", &Fingerprint::weights},
    {"quantization", &Fingerprint::quantization}};

// Names each field that differs, with the value that each side has. Empty if none does.
std::string DescribeDifferences(const Fingerprint& a, std::string_view a_name, const Fingerprint& b,
                                std::string_view b_name);

}  // namespace kvrelay
