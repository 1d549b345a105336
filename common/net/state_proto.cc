#include "common/net/state_proto.h"

#include <bit>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/net/chunk_hasher.h"
#include "common/net/convert.h"

namespace kvrelay {
namespace {

static_assert(std::endian::native == std::endian::little, "payloads are copied as they are");

constexpr char kLayout[] = "NHD";

template <typename Field>
auto ToVector(const Field& field) {
  return std::vector<typename Field::value_type>(field.begin(), field.end());
}

v1::LayerShape LayerToProto(const LayerShape& shape) {
  v1::LayerShape proto;
  proto.set_num_heads(shape.num_heads);
  proto.set_head_dim(shape.head_dim);
  if (!shape.is_recurrent()) return proto;
  v1::RecurrentShape& recurrent = *proto.mutable_recurrent();
  recurrent.set_num_heads(shape.recurrent.num_heads);
  recurrent.set_key_dim(shape.recurrent.key_dim);
  recurrent.set_value_dim(shape.recurrent.value_dim);
  recurrent.set_num_conv_rows(shape.recurrent.num_conv_rows);
  recurrent.set_num_channels(shape.recurrent.num_channels);
  return proto;
}

LayerShape LayerFromProto(const v1::LayerShape& proto) {
  const v1::RecurrentShape& recurrent = proto.recurrent();
  return {.num_heads = proto.num_heads(),
          .head_dim = proto.head_dim(),
          .recurrent = {.num_heads = recurrent.num_heads(),
                        .key_dim = recurrent.key_dim(),
                        .value_dim = recurrent.value_dim(),
                        .num_conv_rows = recurrent.num_conv_rows(),
                        .num_channels = recurrent.num_channels()}};
}

// Sets the layers of a version 2 manifest.
absl::Status SetEachLayer(const v1::KvManifest& proto, KvGeometry& geometry) {
  if (proto.num_heads() != 0 || proto.head_dim() != 0) {
    return InvalidArgument(
        "in version 2, num_heads and head_dim must be 0; each layer has its own");
  }
  if (proto.num_layers() != proto.layers_size()) {
    return InvalidArgument("num_layers is ", proto.num_layers(), ", but layers has ",
                           proto.layers_size(), " entries");
  }
  std::vector<LayerShape> shapes;
  for (const v1::LayerShape& layer : proto.layers()) shapes.push_back(LayerFromProto(layer));
  return SetCheckedLayers(std::move(shapes), geometry);
}

}  // namespace

v1::KvManifest ToProto(const StateManifest& manifest) {
  const KvGeometry& geometry = manifest.geometry;
  v1::KvManifest proto;
  proto.set_format(manifest.format());
  proto.set_version(StateVersionOf(geometry));
  if (manifest.fingerprint) *proto.mutable_fingerprint() = ToProto(*manifest.fingerprint);
  proto.set_batch_size(std::ssize(manifest.sequences));
  proto.set_num_layers(geometry.num_layers);
  proto.set_num_heads(geometry.num_heads);
  proto.set_head_dim(geometry.head_dim);
  for (const LayerShape& shape : geometry.layers) *proto.add_layers() = LayerToProto(shape);
  proto.set_page_size(geometry.page_size);
  proto.set_kv_layout(kLayout);
  proto.set_dtype(ToProto(geometry.dtype));
  proto.set_next_free_page(manifest.num_pages);
  proto.set_derived_from_tokens(manifest.derived_from_tokens);

  const StateLists lists = ListsOf(manifest);
  for (const std::vector<int>& table : lists.page_tables) {
    proto.add_page_indices_per_request()->mutable_pages()->Add(table.begin(), table.end());
  }
  proto.mutable_seq_lens()->Add(lists.seq_lens.begin(), lists.seq_lens.end());
  proto.mutable_tokens()->Add(lists.tokens.begin(), lists.tokens.end());
  AddRuns(lists.positions, *proto.mutable_positions());
  proto.mutable_next_position()->Add(lists.next_position.begin(), lists.next_position.end());
  proto.mutable_chats_json()->Add(lists.chats_json.begin(), lists.chats_json.end());
  return proto;
}

absl::StatusOr<KvGeometry> GeometryOf(const v1::KvManifest& proto) {
  KVRELAY_RETURN_IF_ERROR(CheckStateVersion(proto.version()));
  KvGeometry geometry = {proto.num_layers(), proto.num_heads(), proto.head_dim(),
                         proto.page_size()};
  KVRELAY_ASSIGN_OR_RETURN(geometry.dtype, FromProto(proto.dtype()));
  if (proto.version() == 1 && proto.layers_size() > 0) {
    return InvalidArgument("a manifest that has layers must have version 2, not 1");
  }
  KVRELAY_RETURN_IF_ERROR(proto.version() == 1 ? CheckLayers(geometry)
                                               : SetEachLayer(proto, geometry));
  return geometry;
}

absl::StatusOr<StateManifest> FromProto(const v1::KvManifest& proto) {
  StateManifest manifest{.num_pages = proto.next_free_page(),
                         .derived_from_tokens = proto.derived_from_tokens()};
  KVRELAY_RETURN_IF_ERROR(SetFormat(proto.format(), proto.version(), manifest));
  KVRELAY_ASSIGN_OR_RETURN(manifest.geometry, GeometryOf(proto));
  if (proto.has_fingerprint()) manifest.fingerprint = FromProto(proto.fingerprint());
  if (proto.kv_layout() != kLayout) {
    return InvalidArgument("kv_layout is \"", proto.kv_layout(), "\", and chunks are always ",
                           kLayout);
  }
  if (proto.batch_size() != proto.seq_lens_size()) {
    return InvalidArgument("batch_size is ", proto.batch_size(), ", but seq_lens has ",
                           proto.seq_lens_size(), " entries");
  }
  StateLists lists{.seq_lens = ToVector(proto.seq_lens()),
                   .tokens = ToVector(proto.tokens()),
                   .positions = FromProto(proto.positions()),
                   .next_position = ToVector(proto.next_position()),
                   .chats_json = ToVector(proto.chats_json())};
  for (const v1::PageTable& table : proto.page_indices_per_request()) {
    lists.page_tables.push_back(ToVector(table.pages()));
  }
  KVRELAY_RETURN_IF_ERROR(SetSequences(lists, manifest));
  return manifest;
}

void AddRuns(std::span<const Positions::Run> runs,
             google::protobuf::RepeatedPtrField<v1::PositionRun>& proto) {
  for (const auto [first, count] : runs) {
    v1::PositionRun& run = *proto.Add();
    run.set_first(first);
    run.set_count(count);
  }
}

std::vector<Positions::Run> FromProto(
    const google::protobuf::RepeatedPtrField<v1::PositionRun>& proto) {
  std::vector<Positions::Run> runs;
  for (const v1::PositionRun& run : proto) runs.push_back({run.first(), run.count()});
  return runs;
}

uint64_t ChunkChecksum(const v1::KvChunk& header, std::span<const char> payload) {
  ChunkHasher hasher(header);
  hasher.Add({payload.data(), payload.size()});
  return hasher.checksum();
}

int ChunkHeads(const LayerShape& shape) {
  return shape.is_recurrent() ? shape.recurrent.num_heads : shape.num_heads;
}

void SealChunk(int layer, SlotRange slots, int num_heads, std::span<const char> payload,
               v1::KvChunk& chunk) {
  chunk.set_layer(layer);
  chunk.set_first_head(0);
  chunk.set_num_heads(num_heads);
  chunk.set_first_position(slots.begin);
  chunk.set_num_tokens(slots.size());
  chunk.set_checksum(ChunkChecksum(chunk, payload));
}

absl::Status VerifyChunk(const v1::KvChunk& chunk, int num_heads) {
  const bool has_every_head = chunk.first_head() == 0 && chunk.num_heads() == num_heads;
  if (has_every_head && chunk.checksum() == ChunkChecksum(chunk, chunk.payload())) {
    return absl::OkStatus();
  }
  return Error(absl::StatusCode::kDataLoss, "the chunk of layer ", chunk.layer(), " at position ",
               chunk.first_position(),
               has_every_head ? " fails its checksum" : " does not hold every head");
}

absl::Status VerifyChunk(const v1::KvChunk& chunk, const KvGeometry& geometry) {
  const bool has_layer = chunk.layer() >= 0 && chunk.layer() < geometry.num_layers;
  return VerifyChunk(chunk,
                     has_layer ? ChunkHeads(geometry.ShapeOf(chunk.layer())) : chunk.num_heads());
}

}  // namespace kvrelay
