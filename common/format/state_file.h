// State dicts as safetensors files, read and written in bounded memory. Errors name the path.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "common/format/manifest.h"
#include "common/format/tensor_file.h"

namespace kvrelay {

// A block is some slots of one layer, in the manifest's type; see kv_block.h. A recurrent layer's
// block is the state of one sequence, whose index is its slot. A layer that keeps nothing has none.

// The file appears at Commit(), or not at all. Not thread-safe.
class StateFileWriter {
 public:
  // The manifest must be valid. `extra` is metadata beyond the format's own.
  static absl::StatusOr<StateFileWriter> Create(const std::filesystem::path& path,
                                                const StateManifest& manifest,
                                                FileAccess access = FileAccess::kUsual,
                                                Metadata extra = {});

  // Blocks must come in the order that kv_state.proto gives for chunks. Slots that no sequence uses
  // stay zero, and so do the recurrent states of empty sequences.
  absl::Status Write(int layer, int first, int count, std::string_view block);
  // Fails if any KV is missing.
  absl::Status Commit();

 private:
  StateFileWriter(const StateManifest& manifest, std::unique_ptr<TensorFileWriter> file)
      : is_dense_(manifest.is_dense),
        geometry_(manifest.geometry),
        coverage_(manifest),
        file_(std::move(file)) {}

  absl::Status WriteByHead(const std::string& tensor, const LayerShape& shape, SlotRange slots,
                           std::string_view plane);

  bool is_dense_;
  KvGeometry geometry_;
  Coverage coverage_;
  std::unique_ptr<TensorFileWriter> file_;
};

// A state dict on disk, open for reading. Immutable and thread-safe.
class StateFile {
 public:
  // Reads all of it once, and refuses one that is truncated, corrupt or of another kind.
  static absl::StatusOr<StateFile> Open(const std::filesystem::path& path);

  const StateManifest& manifest() const { return manifest_; }
  // Null if it is not there.
  const std::string* FindMetadata(const std::string& key) const { return file_.FindMetadata(key); }

  // Replaces `block` by the KV of these slots, which must lie within the layer's tensors. DATA_LOSS
  // if that part of the file has changed since Open().
  absl::Status Read(int layer, SlotRange slots, std::string& block) const;

 private:
  StateFile(TensorFile file, StateManifest manifest)
      : file_(std::move(file)), manifest_(std::move(manifest)) {}

  absl::Status ReadByHead(const TensorFile::Entry& tensor, const LayerShape& shape, SlotRange slots,
                          std::string& block) const;

  TensorFile file_;
  StateManifest manifest_;
};

// The name that safetensors has for a type: "BF16".
std::string_view TensorTypeOf(DType dtype);
// The tensor that holds a plane of a layer's blocks: "layers.3.k_cache".
std::string PlaneName(int layer, int plane);
// The same for a recurrent layer: "layers.3.conv_state".
std::string RecurrentPlaneName(int layer, int plane);
// Whichever of those two applies to a layer of this shape.
std::string PlaneName(const LayerShape& shape, int layer, int plane);
// The tensors of one layer.
std::vector<TensorSpec> LayerTensors(const StateManifest& manifest, int layer);

// The metadata entries that repeat the tensors' shapes and type.
Metadata GeometryMetadata(const StateManifest& manifest);
std::string FingerprintJson(const Fingerprint& fingerprint);

}  // namespace kvrelay
