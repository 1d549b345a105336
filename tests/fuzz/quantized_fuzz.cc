// The input is a config.json, a JSON object that gives each tensor's dtype and shape, and the bytes
// that every tensor repeats. So any shapes that a mutation makes are those of a sound file.
#include <list>

#include "common/base/json.h"
#include "common/model/quantized/find_modules.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/read_weights.h"

namespace kvrelay::test {

void Fuzz(std::string_view input) {
  const absl::StatusOr<Json> config = ParseJson(TakePart(input));
  const absl::StatusOr<Json> shapes = ParseJson(TakePart(input));
  if (!config.ok() || !config->is_object() || !shapes.ok() || !shapes->is_object()) return;
  const auto scheme = ReadQuantizationScheme({"fuzz", {{"config.json", [&] { return config; }}}});
  if (!scheme.ok() || input.empty()) return;

  // A vector has no spare room at its end, where a sanitizer would miss a stray read.
  std::list<std::vector<char>> contents;
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, entry] : shapes->get_ref<const Json::object_t&>()) {
    if (!entry.is_array() || entry.empty() || !entry[0].is_string()) return;
    Tensor& tensor = tensors[name] = {entry[0].get<std::string>()};
    int64_t size_bytes = ElementSize(tensor.dtype);
    if (size_bytes == 0) return;
    for (size_t i = 1; i < entry.size(); ++i) {
      if (!entry[i].is_number_unsigned() || entry[i].get<uint64_t>() > INT32_MAX) return;
      size_bytes *= tensor.shape.emplace_back(entry[i].get<int64_t>());
      if (size_bytes > 1 << 18) return;
    }
    std::vector<char>& bytes = contents.emplace_back(size_bytes);
    for (int64_t i = 0; i < size_bytes; ++i) bytes[i] = input[i % input.size()];
    tensor.bytes = {bytes.data(), bytes.size()};
  }
  const auto modules = TakeQuantizedModules(*scheme, tensors);
  if (!modules.ok()) return;
  for (const auto& [name, module] : *modules) DecodeEnds(module.Info(), module.Open());
}

}  // namespace kvrelay::test
