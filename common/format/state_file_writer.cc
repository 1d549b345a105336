#include <algorithm>

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/format/kv_block.h"
#include "common/format/state_file.h"

namespace kvrelay {
namespace {

struct IntTensor {
  std::string name;
  std::vector<int> values;
  int num_cols = 0;  // 0 for a vector
};

std::vector<IntTensor> IntTensors(const StateManifest& manifest, const StateLists& lists) {
  std::vector<IntTensor> tensors = {{"seq_lens", lists.seq_lens}, {"tokens", lists.tokens}};
  if (!manifest.is_dense) {
    std::vector<int> indptr = {0}, indices;
    for (const std::vector<int>& table : lists.page_tables) {
      indices.insert(indices.end(), table.begin(), table.end());
      indptr.push_back(std::ssize(indices));
    }
    tensors.insert(tensors.end(), {{"kv_indptr", indptr}, {"kv_indices", indices}});
  }
  if (!std::ranges::all_of(manifest.sequences, &Positions::is_plain, &StateSequence::positions)) {
    std::vector<int> runs;
    for (const auto [first, count] : lists.positions) runs.insert(runs.end(), {first, count});
    tensors.insert(tensors.end(), {{"positions", runs, 2}, {"next_position", lists.next_position}});
  }
  return tensors;
}

Metadata MetadataOf(const StateManifest& manifest, const StateLists& lists) {
  Metadata metadata = GeometryMetadata(manifest);
  metadata["format"] = manifest.format();
  metadata["version"] = Cat(StateVersionOf(manifest.geometry));
  metadata["derived_from_tokens"] = manifest.derived_from_tokens ? "true" : "false";
  if (manifest.fingerprint) metadata["fingerprint"] = FingerprintJson(*manifest.fingerprint);
  if (!lists.chats_json.empty()) metadata["chats"] = Json(lists.chats_json).dump();
  return metadata;
}

}  // namespace

std::string_view TensorTypeOf(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "F32";
    case DType::kF16:
      return "F16";
    case DType::kBF16:
      return "BF16";
    case DType::kInt8:
      return "I8";
    case DType::kFp8:
      return "F8_E4M3";
  }
  return {};
}

std::string PlaneName(int layer, int plane) {
  constexpr const char* kNames[kNumPlanes] = {"k_cache", "v_cache", "k_scale", "v_scale"};
  return Cat("layers.", layer, ".", kNames[plane]);
}

std::string RecurrentPlaneName(int layer, int plane) {
  return Cat("layers.", layer, plane == 0 ? ".conv_state" : ".recurrent_state");
}

std::string PlaneName(const LayerShape& shape, int layer, int plane) {
  return shape.is_recurrent() ? RecurrentPlaneName(layer, plane) : PlaneName(layer, plane);
}

std::vector<TensorSpec> LayerTensors(const StateManifest& manifest, int layer) {
  const KvGeometry& g = manifest.geometry;
  const LayerShape own = g.ShapeOf(layer);
  const int64_t batch_size = std::ssize(manifest.sequences);
  if (own.is_recurrent()) {
    const RecurrentShape& r = own.recurrent;
    return {
        {RecurrentPlaneName(layer, 0), "F32", {batch_size, r.num_conv_rows, r.num_channels}},
        {RecurrentPlaneName(layer, 1), "F32", {batch_size, r.num_heads, r.key_dim, r.value_dim}}};
  }
  if (!own.has_pages()) return {};
  const std::string dtype(TensorTypeOf(g.dtype));
  Shape shape = {manifest.num_pages, g.page_size, own.num_heads, own.head_dim};
  if (manifest.is_dense) {
    shape = {batch_size, own.num_heads, manifest.num_pages > 0 ? g.page_size : 0, own.head_dim};
  }
  std::vector<TensorSpec> tensors = {{PlaneName(layer, 0), dtype, shape},
                                     {PlaneName(layer, 1), dtype, shape}};
  shape.pop_back();
  for (int plane = 2; HasScales(g.dtype) && plane < kNumPlanes; ++plane) {
    tensors.push_back({PlaneName(layer, plane), "F32", shape});
  }
  return tensors;
}

Metadata GeometryMetadata(const StateManifest& manifest) {
  const KvGeometry& geometry = manifest.geometry;
  Metadata metadata = {{"batch_size", Cat(manifest.sequences.size())},
                       {"num_layers", Cat(geometry.num_layers)},
                       {"kv_layout", manifest.is_dense ? "HND" : "NHD"},
                       {"dtype", Cat(NameOf(geometry.dtype))}};
  if (geometry.is_uniform()) {
    metadata["num_heads"] = Cat(geometry.num_heads);
    metadata["head_dim"] = Cat(geometry.head_dim);
  }
  if (!manifest.is_dense) {
    metadata["page_size"] = Cat(geometry.page_size);
    metadata["next_free_page"] = Cat(manifest.num_pages);
  }
  return metadata;
}

std::string FingerprintJson(const Fingerprint& fingerprint) {
  Json object;
  for (const auto& [name, field] : kFingerprintFields) object[name] = fingerprint.*field;
  return object.dump();
}

absl::StatusOr<StateFileWriter> StateFileWriter::Create(const std::filesystem::path& path,
                                                        const StateManifest& manifest,
                                                        FileAccess access, Metadata extra) {
  const StateLists lists = ListsOf(manifest);
  const std::vector<IntTensor> integers = IntTensors(manifest, lists);
  std::vector<TensorSpec> specs;
  for (const auto& [name, values, num_cols] : integers) {
    const int64_t size = std::ssize(values);
    specs.push_back({name, "I32", num_cols == 0 ? Shape{size} : Shape{size / num_cols, num_cols}});
  }
  for (int layer = 0; layer < manifest.geometry.num_layers; ++layer) {
    std::ranges::copy(LayerTensors(manifest, layer), std::back_inserter(specs));
  }
  Metadata metadata = MetadataOf(manifest, lists);
  metadata.merge(extra);
  KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<TensorFileWriter> file,
                           TensorFileWriter::Create(path, specs, std::move(metadata), access));
  for (const IntTensor& tensor : integers) {
    KVRELAY_RETURN_IF_ERROR(file->Write(tensor.name, 0, BytesOf(tensor.values)));
  }
  return StateFileWriter(manifest, std::move(file));
}

absl::Status StateFileWriter::Write(int layer, int first, int count, std::string_view block) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<SlotRange> parts,
                           coverage_.Add(layer, first, count, std::ssize(block)));
  const LayerShape shape = geometry_.ShapeOf(layer);
  const bool is_by_head = is_dense_ && shape.has_pages();
  const auto plane_bytes = PlaneBytes(shape, geometry_.dtype);
  for (int plane = 0; plane < kNumPlanes; ++plane) {
    const int64_t slot_bytes = plane_bytes[plane];
    if (slot_bytes == 0) continue;
    const std::string name = PlaneName(shape, layer, plane);
    for (const SlotRange part : parts) {
      const std::string_view bytes =
          block.substr((part.begin - first) * slot_bytes, part.size() * slot_bytes);
      KVRELAY_RETURN_IF_ERROR(is_by_head ? WriteByHead(name, shape, part, bytes)
                                         : file_->Write(name, part.begin * slot_bytes, bytes));
    }
    block.remove_prefix(count * slot_bytes);
  }
  return absl::OkStatus();
}

absl::Status StateFileWriter::WriteByHead(const std::string& tensor, const LayerShape& shape,
                                          SlotRange slots, std::string_view plane) {
  const int64_t head_bytes = shape.HeadBytes(geometry_.dtype);
  const int64_t num_heads = shape.num_heads, num_tokens = geometry_.page_size;
  std::string run;
  for (int64_t first = slots.begin; first < slots.end;) {
    const int64_t sequence = first / num_tokens;
    const int64_t end = std::min<int64_t>(slots.end, (sequence + 1) * num_tokens);
    for (int head = 0; head < num_heads; ++head) {
      run.clear();
      for (int64_t slot = first; slot < end; ++slot) {
        run += plane.substr(((slot - slots.begin) * num_heads + head) * head_bytes, head_bytes);
      }
      const int64_t row = (sequence * num_heads + head) * num_tokens + first % num_tokens;
      KVRELAY_RETURN_IF_ERROR(file_->Write(tensor, row * head_bytes, run));
    }
    first = end;
  }
  return absl::OkStatus();
}

absl::Status StateFileWriter::Commit() {
  KVRELAY_RETURN_IF_ERROR(coverage_.CheckComplete());
  return file_->Commit();
}

}  // namespace kvrelay
