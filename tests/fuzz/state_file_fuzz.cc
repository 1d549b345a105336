// The input is a state dict's file. One that opens must read the same once it is written again.
#include "common/format/state_file.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/files.h"

namespace kvrelay::test {
namespace {

// Returns all the KV in use, which it also gives to `writer`, if there is one.
std::string ReadAll(const StateFile& file, StateFileWriter* writer) {
  const Coverage coverage(file.manifest());
  std::string all, block;
  for (int layer = 0; layer < file.manifest().geometry.num_layers; ++layer) {
    for (const SlotRange slots : coverage.used(layer)) {
      KVRELAY_CHECK(file.Read(layer, slots, block).ok());
      all += block;
      if (writer) KVRELAY_CHECK(writer->Write(layer, slots.begin, slots.size(), block).ok());
    }
  }
  return all;
}

}  // namespace

void Fuzz(std::string_view input) {
  static const TempDir folder;
  WriteFile(folder / "given", AsSafetensors(input));
  const absl::StatusOr<StateFile> given = StateFile::Open(folder / "given");
  if (!given.ok()) return;
  StateFileWriter writer = StateFileWriter::Create(folder / "copy", given->manifest()).value();
  const std::string kv = ReadAll(*given, &writer);
  KVRELAY_CHECK(writer.Commit().ok());
  KVRELAY_CHECK(ReadAll(StateFile::Open(folder / "copy").value(), nullptr) == kv);
}

}  // namespace kvrelay::test
