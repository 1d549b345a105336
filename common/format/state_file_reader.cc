#include <absl/strings/numbers.h>

#include <algorithm>
#include <limits>
#include <set>

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/format/kv_block.h"
#include "common/format/state_file.h"

namespace kvrelay {
namespace {

std::string TextOf(const TensorFile& file, const std::string& key) {
  const std::string* text = file.FindMetadata(key);
  return text ? *text : "";
}

std::optional<DType> DTypeOf(const TensorFile::Entry& tensor) {
  for (const DType dtype : kAllDTypes) {
    if (tensor.dtype == TensorTypeOf(dtype)) return dtype;
  }
  return std::nullopt;
}

// Returns the extents of a layer's tensor, which must have `rank` of them. `needs` ends the error.
absl::StatusOr<std::vector<int>> ExtentsOf(const TensorFile& file, const std::string& name,
                                           size_t rank, const char* needs) {
  const TensorFile::Entry* tensor = file.FindTensor(name);
  if (tensor == nullptr) return InvalidArgument("it has no tensor ", name);
  const Shape& shape = tensor->shape;
  if (shape.size() != rank || std::ranges::max(shape) > std::numeric_limits<int>::max() ||
      !DTypeOf(*tensor)) {
    return InvalidArgument(name, " is ", tensor->dtype, " ", FormatShape(shape), "; it needs ",
                           needs);
  }
  return std::vector<int>(shape.begin(), shape.end());
}

absl::StatusOr<std::vector<int>> KeyExtents(const TensorFile& file, int layer) {
  return ExtentsOf(file, PlaneName(layer, 0), 4,
                   "four dimensions of F32, F16, BF16, I8 or F8_E4M3");
}

absl::StatusOr<LayerShape> ReadHeads(const TensorFile& file, int layer, bool is_dense) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<int> keys, KeyExtents(file, layer));
  return LayerShape{.num_heads = keys[is_dense ? 1 : 2], .head_dim = keys[3]};
}

// In version 2, a layer's tensors say what kind of layer it is.
absl::StatusOr<LayerShape> ReadLayer(const TensorFile& file, int layer, bool is_dense) {
  if (file.FindTensor(PlaneName(layer, 0))) return ReadHeads(file, layer, is_dense);
  const std::string conv_name = RecurrentPlaneName(layer, 0);
  const std::string matrix_name = RecurrentPlaneName(layer, 1);
  if (!file.FindTensor(conv_name) && !file.FindTensor(matrix_name)) return LayerShape();
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<int> conv,
                           ExtentsOf(file, conv_name, 3, "three dimensions of F32"));
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<int> matrices,
                           ExtentsOf(file, matrix_name, 4, "four dimensions of F32"));
  return LayerShape{.recurrent = {.num_heads = matrices[1],
                                  .key_dim = matrices[2],
                                  .value_dim = matrices[3],
                                  .num_conv_rows = conv[1],
                                  .num_channels = conv[2]}};
}

// In version 1 every layer is like the first.
absl::Status ReadUniformLayers(const TensorFile& file, bool is_dense, KvGeometry& geometry) {
  KVRELAY_ASSIGN_OR_RETURN(const LayerShape shape, ReadHeads(file, 0, is_dense));
  while (file.FindTensor(PlaneName(geometry.num_layers, 0))) ++geometry.num_layers;
  geometry.num_heads = shape.num_heads;
  geometry.head_dim = shape.head_dim;
  return CheckLayers(geometry);
}

// In version 2 a layer may have no tensor, so only the metadata can say how many there are.
absl::Status ReadEachLayer(const TensorFile& file, bool is_dense, KvGeometry& geometry) {
  int num_layers = 0;
  if (!absl::SimpleAtoi(TextOf(file, "num_layers"), &num_layers)) {
    return InvalidArgument("version 2 needs the number of layers in its metadata, as num_layers");
  }
  KVRELAY_RETURN_IF_ERROR(RequireWithin("num_layers", num_layers, 1, kMaxStateExtent));
  for (const char* key : {"num_heads", "head_dim"}) {
    if (file.FindMetadata(key)) {
      return InvalidArgument("version 2 has no ", key, " in its metadata; each layer has its own");
    }
  }
  std::vector<LayerShape> shapes(num_layers);
  for (int layer = 0; layer < num_layers; ++layer) {
    KVRELAY_ASSIGN_OR_RETURN(shapes[layer], ReadLayer(file, layer, is_dense));
  }
  return SetCheckedLayers(std::move(shapes), geometry);
}

// Takes the pages and the type from the first layer that has keys. CheckAgreement() compares the
// other tensors with it.
absl::Status ReadGeometry(const TensorFile& file, int version, StateManifest& manifest) {
  KvGeometry& geometry = manifest.geometry;
  KVRELAY_RETURN_IF_ERROR(version == 1 ? ReadUniformLayers(file, manifest.is_dense, geometry)
                                       : ReadEachLayer(file, manifest.is_dense, geometry));
  int layer = 0;
  while (!geometry.ShapeOf(layer).has_pages()) ++layer;
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<int> keys, KeyExtents(file, layer));
  geometry.page_size = manifest.is_dense ? std::max(keys[2], 1) : keys[1];
  geometry.dtype = DTypeOf(*file.FindTensor(PlaneName(layer, 0))).value_or(DType::kF32);
  manifest.num_pages = manifest.is_dense && keys[2] == 0 ? 0 : keys[0];
  return absl::OkStatus();
}

absl::Status ReadPageTables(const TensorFile& file, bool is_dense, StateLists& lists) {
  for (int i = 0; is_dense && i < std::ssize(lists.seq_lens); ++i) {
    lists.page_tables.emplace_back(lists.seq_lens[i] > 0 ? 1 : 0, i);
  }
  if (is_dense) return absl::OkStatus();
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<int> indptr, file.ReadInts("kv_indptr"));
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<int> indices, file.ReadInts("kv_indices"));
  if (indptr.empty() || indptr.front() != 0 || indptr.back() != std::ssize(indices) ||
      !std::ranges::is_sorted(indptr)) {
    return InvalidArgument("kv_indptr must ascend from 0 to the size of kv_indices");
  }
  for (size_t i = 0; i + 1 < indptr.size(); ++i) {
    lists.page_tables.emplace_back(indices.begin() + indptr[i], indices.begin() + indptr[i + 1]);
  }
  return absl::OkStatus();
}

absl::StatusOr<StateLists> ReadLists(const TensorFile& file, bool is_dense) {
  if (!file.FindTensor("seq_lens")) return InvalidArgument("it has no tensor seq_lens");
  StateLists lists;
  KVRELAY_ASSIGN_OR_RETURN(lists.seq_lens, file.ReadInts("seq_lens"));
  KVRELAY_RETURN_IF_ERROR(ReadPageTables(file, is_dense, lists));
  KVRELAY_ASSIGN_OR_RETURN(lists.tokens, file.ReadInts("tokens"));
  KVRELAY_ASSIGN_OR_RETURN(lists.next_position, file.ReadInts("next_position"));
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<int> runs, file.ReadInts("positions"));
  if (!runs.empty() && file.FindTensor("positions")->shape != Shape{std::ssize(runs) / 2, 2}) {
    return InvalidArgument("positions must be [runs, 2]: each run's first position, and its count");
  }
  for (size_t i = 0; i < runs.size(); i += 2) lists.positions.push_back({runs[i], runs[i + 1]});

  if (const std::string* text = file.FindMetadata("chats")) {
    const Json chats = ParseJson(*text).value_or(Json());
    if (!chats.is_array() || !std::all_of(chats.begin(), chats.end(),
                                          [](const Json& chat) { return chat.is_string(); })) {
      return InvalidArgument("its chats must be a JSON list of strings");
    }
    lists.chats_json = chats.get<std::vector<std::string>>();
  }
  return lists;
}

absl::Status ReadFingerprint(const TensorFile& file, StateManifest& manifest) {
  const std::string* text = file.FindMetadata("fingerprint");
  if (text == nullptr) return absl::OkStatus();
  if (!file.has_checksums()) {
    return absl::DataLossError("the file is corrupt: it has a fingerprint but no checksums");
  }
  const Json object = ParseJson(*text).value_or(Json());
  Fingerprint& fingerprint = manifest.fingerprint.emplace();
  for (const auto& [name, field] : kFingerprintFields) {
    const Json* value = FindMember(object, name);
    if (!value || !value->is_string()) return InvalidArgument("its fingerprint has no ", name);
    fingerprint.*field = value->get<std::string>();
  }
  return absl::OkStatus();
}

absl::Status CheckAgreement(const TensorFile& file, const StateManifest& manifest) {
  for (const auto& [key, value] : GeometryMetadata(manifest)) {
    if (const std::string* stated = file.FindMetadata(key); stated && *stated != value) {
      return InvalidArgument("its ", key, " is ", *stated, ", but its tensors call for ", value);
    }
  }
  for (int layer = 0; layer < manifest.geometry.num_layers; ++layer) {
    for (const auto& [name, dtype, shape] : LayerTensors(manifest, layer)) {
      const TensorFile::Entry* tensor = file.FindTensor(name);
      if (tensor == nullptr) return InvalidArgument("it has no tensor ", name);
      if (tensor->dtype == dtype && tensor->shape == shape) continue;
      return InvalidArgument(name, " is ", tensor->dtype, " ", FormatShape(tensor->shape), ", not ",
                             dtype, " ", FormatShape(shape));
    }
  }
  return absl::OkStatus();
}

// A layer without tensors keeps nothing. So if a misspelt or a future kind of tensor were ignored,
// its layer's state would be lost without an error.
absl::Status CheckForUnknownTensors(const TensorFile& file, const StateManifest& manifest) {
  std::set<std::string> known;
  for (int layer = 0; layer < manifest.geometry.num_layers; ++layer) {
    for (const TensorSpec& spec : LayerTensors(manifest, layer)) known.insert(spec.name);
  }
  for (const auto& [name, tensor] : file.tensors()) {
    if (!name.starts_with("layers.") || known.contains(name)) continue;
    return InvalidArgument("it has a tensor ", name, ", which belongs to none of its ",
                           manifest.geometry.num_layers, " layers");
  }
  return absl::OkStatus();
}

absl::StatusOr<StateManifest> ReadManifest(const TensorFile& file) {
  StateManifest manifest;
  int version = 0;
  if (!absl::SimpleAtoi(TextOf(file, "version"), &version)) version = 0;
  KVRELAY_RETURN_IF_ERROR(SetFormat(TextOf(file, "format"), version, manifest));
  KVRELAY_RETURN_IF_ERROR(ReadFingerprint(file, manifest));
  KVRELAY_RETURN_IF_ERROR(ReadGeometry(file, version, manifest));
  KVRELAY_ASSIGN_OR_RETURN(const StateLists lists, ReadLists(file, manifest.is_dense));
  KVRELAY_RETURN_IF_ERROR(SetSequences(lists, manifest));
  KVRELAY_RETURN_IF_ERROR(CheckAgreement(file, manifest));
  if (version > 1) KVRELAY_RETURN_IF_ERROR(CheckForUnknownTensors(file, manifest));
  manifest.derived_from_tokens = TextOf(file, "derived_from_tokens") == "true";
  return manifest;
}

}  // namespace

absl::StatusOr<StateFile> StateFile::Open(const std::filesystem::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(TensorFile file, TensorFile::Open(path));
  absl::StatusOr<StateManifest> manifest = ReadManifest(file);
  KVRELAY_RETURN_IF_ERROR(Annotate(manifest.status(), path.string()));
  return StateFile(std::move(file), *std::move(manifest));
}

absl::Status StateFile::Read(int layer, SlotRange slots, std::string& block) const {
  const LayerShape shape = manifest_.geometry.ShapeOf(layer);
  const auto plane_bytes = PlaneBytes(shape, manifest_.geometry.dtype);
  block.clear();
  for (int plane = 0; plane < kNumPlanes; ++plane) {
    if (plane_bytes[plane] == 0) continue;
    const TensorFile::Entry& tensor = *file_.FindTensor(PlaneName(shape, layer, plane));
    KVRELAY_RETURN_IF_ERROR(manifest_.is_dense && shape.has_pages()
                                ? ReadByHead(tensor, shape, slots, block)
                                : file_.Read(tensor, slots.begin * plane_bytes[plane],
                                             slots.size() * plane_bytes[plane], block));
  }
  return absl::OkStatus();
}

// Appends a plane of a dense file, which has heads before tokens, with its tokens before heads.
absl::Status StateFile::ReadByHead(const TensorFile::Entry& tensor, const LayerShape& shape,
                                   SlotRange slots, std::string& block) const {
  const KvGeometry& geometry = manifest_.geometry;
  const int64_t head_bytes = shape.HeadBytes(geometry.dtype);
  const int64_t num_heads = shape.num_heads, num_tokens = geometry.page_size;
  std::string runs;  // [num_heads, count] heads of one sequence
  for (int64_t first = slots.begin, count = 0; first < slots.end; first += count) {
    const int64_t sequence = first / num_tokens;
    count = std::min<int64_t>(slots.end, (sequence + 1) * num_tokens) - first;
    runs.clear();
    for (int64_t head = 0; head < num_heads; ++head) {
      const int64_t row = (sequence * num_heads + head) * num_tokens + first % num_tokens;
      KVRELAY_RETURN_IF_ERROR(file_.Read(tensor, row * head_bytes, count * head_bytes, runs));
    }
    for (int64_t token = 0; token < count; ++token) {
      for (int64_t head = 0; head < num_heads; ++head)
        block.append(runs, (head * count + token) * head_bytes, head_bytes);
    }
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
