// The input is a pytorch_model.bin, in either format.
#include "common/format/torch/torch_file.h"
#include "tests/fuzz/fuzz.h"

namespace kvrelay::test {

void Fuzz(std::string_view input) {
  const absl::StatusOr<TorchFile> parsed = ParseTorchFile(input);
  if (!parsed.ok()) return;
  size_t copied_bytes = 0;
  for (const std::string& copy : parsed->copies) copied_bytes += copy.size();
  KVRELAY_CHECK(copied_bytes <= 2 * input.size());
  for (const auto& [name, tensor] : parsed->tensors) {
    double size_bytes = ElementSize(tensor.dtype);
    for (const int64_t extent : tensor.shape) size_bytes = extent == 0 ? 0 : size_bytes * extent;
    KVRELAY_CHECK(size_bytes == tensor.bytes.size());
    const auto holds = [bytes = tensor.bytes](std::string_view whole) {
      return bytes.data() >= whole.data() &&
             bytes.data() + bytes.size() <= whole.data() + whole.size();
    };
    KVRELAY_CHECK(holds(input) || std::any_of(parsed->copies.begin(), parsed->copies.end(), holds));
  }
}

}  // namespace kvrelay::test
