#include "common/format/fingerprint.h"

#include <absl/strings/str_join.h>

#include <vector>

#include "common/base/status.h"

namespace kvrelay {

std::string DescribeDifferences(const Fingerprint& a, std::string_view a_name, const Fingerprint& b,
                                std::string_view b_name) {
  std::vector<std::string> differences;
  for (const auto& [name, field] : kFingerprintFields) {
    if (a.*field == b.*field) continue;
    differences.push_back(
        Cat(name, " (", a_name, " has ", a.*field, "; ", b_name, " has ", b.*field, ")"));
  }
  return absl::StrJoin(differences, " and ");
}

}  // namespace kvrelay
