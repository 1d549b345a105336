#include "tests/support/checkpoint_copy.h"

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/model/checkpoint.h"

namespace kvrelay::test {

std::string SafetensorsFile(std::string_view header, std::string_view data) {
  const uint64_t size = header.size();
  return Cat(std::string_view(reinterpret_cast<const char*>(&size), sizeof size), header, data);
}

CheckpointCopy::CheckpointCopy(std::string_view name) : TempDir(DataPath("models") / name) {}

void CheckpointCopy::SetConfig(std::string_view members) const {
  Json config = ReadJsonObject(path() / "config.json").value();
  config.update(Json::parse(members));
  WriteFile(path() / "config.json", config.dump());
}

void CheckpointCopy::EditTensors(absl::FunctionRef<void(Tensors&)> edit) const {
  const Checkpoint checkpoint = Checkpoint::Open(path()).value();
  Tensors tensors = checkpoint.tensors();
  edit(tensors);

  Json header;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.shape},
                    {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
    data += tensor.bytes;
  }
  for (const auto& entry : std::filesystem::directory_iterator(path())) {
    if (entry.path().filename().string().starts_with("model")) std::filesystem::remove(entry);
  }
  // An odd length leaves every tensor misaligned, which the format allows.
  std::string text = header.dump();
  text.resize(text.size() | 1, ' ');
  WriteFile(path() / "model.safetensors", SafetensorsFile(text, data));
}

}  // namespace kvrelay::test
