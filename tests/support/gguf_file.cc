#include "tests/support/gguf_file.h"

#include <bit>

#include "common/format/gguf/header.h"
#include "tests/support/files.h"

namespace kvrelay::test {
namespace {

std::string Text(const std::string& text) { return Integer(text.size(), 8) + text; }

uint32_t TypeOf(const Json& value) {
  if (value.is_number()) return value.is_number_float() ? 6 : 11;
  if (value.is_boolean()) return 7;
  return value.is_string() ? 8 : 9;
}

std::string Encode(const Json& value) {
  if (value.is_number_float()) return Integer(std::bit_cast<uint32_t>(value.get<float>()), 4);
  if (value.is_number()) return Integer(value.get<int64_t>(), 8);
  if (value.is_boolean()) return Integer(value.get<bool>(), 1);
  if (value.is_string()) return Text(value.get<std::string>());
  std::string bytes = Integer(value.empty() ? 0 : TypeOf(value[0]), 4) + Integer(value.size(), 8);
  for (const Json& element : value) bytes += Encode(element);
  return bytes;
}

void Align(std::string& bytes) { bytes.resize((bytes.size() + 31) / 32 * 32); }

}  // namespace

GgufFile::GgufFile(const std::filesystem::path& path) {
  const std::string file = Slurp(path);
  const gguf::Header header = gguf::ParseFile(file).value();
  for (const auto& [key, value] : header.metadata) metadata[key] = value.ToJson();
  for (const auto& [name, tensor] : header.tensors) {
    tensors[name] = {tensor.type->id, tensor.shape, std::string(tensor.bytes)};
  }
}

std::string GgufFile::Bytes() const {
  std::string header = "GGUF" + Integer(3, 4) + Integer(tensors.size(), 8), data;
  header += Integer(metadata.size(), 8);
  for (const auto& [key, value] : metadata.get_ref<const Json::object_t&>()) {
    header += Text(key) + Integer(TypeOf(value), 4) + Encode(value);
  }
  for (const auto& [name, tensor] : tensors) {
    header += Text(name) + Integer(tensor.shape.size(), 4);
    for (size_t i = tensor.shape.size(); i > 0; --i) header += Integer(tensor.shape[i - 1], 8);
    Align(data);
    header += Integer(tensor.type, 4) + Integer(data.size(), 8);
    data += tensor.bytes;
  }
  Align(header);
  return header + data;
}

std::string Integer(uint64_t value, int size) {
  return {reinterpret_cast<const char*>(&value), static_cast<size_t>(size)};
}

}  // namespace kvrelay::test
