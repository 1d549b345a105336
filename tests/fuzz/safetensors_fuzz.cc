// The input is a safetensors file.
#include "common/format/safetensors.h"
#include "tests/fuzz/fuzz.h"

namespace kvrelay::test {

void Fuzz(std::string_view input) {
  const std::string file = AsSafetensors(input);
  const absl::StatusOr<Safetensors> parsed = ParseSafetensors(file);
  if (!parsed.ok()) return;
  for (const auto& [name, tensor] : parsed->tensors) {
    double size_bytes = ElementSize(tensor.dtype);
    for (const int64_t extent : tensor.shape) size_bytes = extent == 0 ? 0 : size_bytes * extent;
    KVRELAY_CHECK(size_bytes == tensor.bytes.size());
    KVRELAY_CHECK(tensor.bytes.data() >= file.data());
    KVRELAY_CHECK(tensor.bytes.data() + tensor.bytes.size() <= file.data() + file.size());
  }
}

}  // namespace kvrelay::test
