#include "common/format/layers.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "common/base/status.h"

namespace kvrelay {
namespace {

constexpr int kLatestVersion = 2;

absl::Status CheckHeads(const LayerShape& shape) {
  KVRELAY_RETURN_IF_ERROR(RequireWithin("num_heads", shape.num_heads, 1, kMaxStateExtent));
  return RequireWithin("head_dim", shape.head_dim, 1, kMaxStateExtent);
}

absl::Status CheckRecurrent(const RecurrentShape& shape) {
  constexpr int64_t kMaxFloats = RecurrentShape::kMaxBytes / sizeof(float);
  // The extents come first, because their products could overflow.
  absl::Status status = RequireWithin("num_heads", shape.num_heads, 1, kMaxStateExtent);
  status.Update(RequireWithin("key_dim", shape.key_dim, 1, kMaxStateExtent));
  status.Update(RequireWithin("value_dim", shape.value_dim, 1, kMaxStateExtent));
  status.Update(RequireWithin("num_conv_rows", shape.num_conv_rows, 0, kMaxStateExtent));
  status.Update(RequireWithin("num_channels", shape.num_channels, 1, kMaxFloats));
  KVRELAY_RETURN_IF_ERROR(status);
  if (shape.size_bytes() <= RecurrentShape::kMaxBytes) return absl::OkStatus();
  return InvalidArgument("its recurrent state has ", shape.size_bytes(),
                         " bytes, and may have at most ", RecurrentShape::kMaxBytes);
}

absl::Status CheckShape(const LayerShape& shape) {
  const bool states_heads = shape.num_heads != 0 || shape.head_dim != 0;
  const bool states_recurrence = shape.recurrent != RecurrentShape();
  if (states_heads && states_recurrence) {
    return InvalidArgument("it has both keys and values and a recurrent state");
  }
  if (states_recurrence) return CheckRecurrent(shape.recurrent);
  return states_heads ? CheckHeads(shape) : absl::OkStatus();
}

absl::Status CheckShapes(std::span<const LayerShape> shapes) {
  KVRELAY_RETURN_IF_ERROR(RequireWithin("num_layers", std::ssize(shapes), 1, kMaxStateExtent));
  for (int layer = 0; layer < std::ssize(shapes); ++layer) {
    KVRELAY_RETURN_IF_ERROR(Annotate(CheckShape(shapes[layer]), Cat("layer ", layer)));
  }
  if (std::ranges::any_of(shapes, &LayerShape::has_pages)) return absl::OkStatus();
  return InvalidArgument("none of its layers has keys and values");
}

// What follows "3 layers" in a description.
std::string DescribeShape(const LayerShape& shape) {
  if (shape.has_pages()) return Cat("of ", shape.num_heads, " KV heads of ", shape.head_dim);
  if (!shape.is_recurrent()) return "without KV";
  const RecurrentShape& state = shape.recurrent;
  return Cat("of ", state.num_heads, " recurrent heads of ", state.key_dim, "x", state.value_dim,
             " and a convolution state of ", state.num_conv_rows, "x", state.num_channels);
}

}  // namespace

int StateVersionOf(const KvGeometry& geometry) { return geometry.is_uniform() ? 1 : 2; }

absl::Status CheckStateVersion(int version) {
  if (version >= 1 && version <= kLatestVersion) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, "the state dict has version ", version,
               ", and this release reads versions 1 and ", kLatestVersion);
}

absl::Status CheckLayers(const KvGeometry& geometry) {
  if (!geometry.is_uniform()) return CheckShapes(geometry.layers);
  KVRELAY_RETURN_IF_ERROR(RequireWithin("num_layers", geometry.num_layers, 1, kMaxStateExtent));
  return CheckHeads(geometry.ShapeOf(0));
}

absl::Status SetCheckedLayers(std::vector<LayerShape> shapes, KvGeometry& geometry) {
  KVRELAY_RETURN_IF_ERROR(CheckShapes(shapes));
  geometry.SetLayers(std::move(shapes));
  return absl::OkStatus();
}

std::string DescribeLayers(const KvGeometry& geometry) {
  if (geometry.is_uniform()) {
    return Cat(geometry.num_layers, " layers ", DescribeShape(geometry.ShapeOf(0)));
  }
  // A model has two or three kinds of layer, but a foreign file may have thousands.
  constexpr size_t kMaxKinds = 4;
  std::vector<std::string> kinds;  // in the order in which they first appear
  std::map<std::string, int> counts;
  for (const LayerShape& shape : geometry.layers) {
    const std::string kind = DescribeShape(shape);
    if (counts[kind]++ == 0) kinds.push_back(kind);
  }
  const bool has_more = kinds.size() > kMaxKinds;
  if (has_more) kinds.resize(kMaxKinds);
  for (std::string& kind : kinds) kind = Cat(counts[kind], " ", kind);
  return Cat(geometry.num_layers, " layers (", absl::StrJoin(kinds, ", "),
             has_more ? ", and others)" : ")");
}

absl::Status RequireWithin(std::string_view field, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return InvalidArgument(field, " must be from ", low, " to ", high, ", not ", value);
}

}  // namespace kvrelay
