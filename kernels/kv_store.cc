#include "kernels/kv_store.h"

#include <algorithm>

namespace kvrelay {

void KvGeometry::SetLayers(std::vector<LayerShape> shapes) {
  num_layers = static_cast<int>(shapes.size());
  const bool are_alike = num_layers > 0 && shapes[0].has_pages() && !shapes[0].is_recurrent() &&
                         std::ranges::count(shapes, shapes[0]) == num_layers;
  num_heads = are_alike ? shapes[0].num_heads : 0;
  head_dim = are_alike ? shapes[0].head_dim : 0;
  layers = are_alike ? std::vector<LayerShape>() : std::move(shapes);
}

bool KvGeometry::HasSameLayers(const KvGeometry& other) const {
  return num_layers == other.num_layers && num_heads == other.num_heads &&
         head_dim == other.head_dim && layers == other.layers;
}

int64_t KvGeometry::TokenBytes(DType as) const {
  if (is_uniform()) return SlotBytes(as) * num_layers;
  int64_t size_bytes = 0;
  for (const LayerShape& layer : layers) size_bytes += layer.has_pages() ? layer.SlotBytes(as) : 0;
  return size_bytes;
}

int64_t KvGeometry::WindowPageBytes() const {
  int64_t size_bytes = 0;
  for (int layer = 0; layer < num_layers; ++layer) {
    if (window.Contains(layer)) size_bytes += ShapeOf(layer).SlotBytes(dtype) * page_size;
  }
  return size_bytes;
}

int64_t KvGeometry::StateBytes() const {
  int64_t size_bytes = 0;
  for (const LayerShape& layer : layers) size_bytes += layer.recurrent.size_bytes();
  return size_bytes;
}

int KvGeometry::PagesPerState() const {
  return static_cast<int>((StateBytes() + PageBytes() - 1) / PageBytes());
}

}  // namespace kvrelay
