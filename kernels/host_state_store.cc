#include "kernels/host_state_store.h"

#include <cstring>

#include "kernels/host_address_space.h"

namespace kvrelay {

KvGeometry StateStoreGeometry(const RecurrentShape& shape, int num_layers) {
  KvGeometry geometry{.page_size = 1, .dtype = DType::kF32};
  geometry.SetLayers(std::vector(num_layers, LayerShape{.recurrent = shape}));
  return geometry;
}

HostStateStore::HostStateStore(const RecurrentShape& shape, int num_layers, int num_states)
    : geometry_(StateStoreGeometry(shape, num_layers)),
      num_states_(num_states),
      sheets_{.sheets_per_page = num_layers, .sheet_bytes = shape.size_bytes()},
      memory_(ReserveOnHost(sheets_.End(num_states), /*is_scattered=*/false), {sheets_},
              num_states) {}

float* HostStateStore::State(StateId state, int layer) const {
  memory_.Require({&state, 1});
  return reinterpret_cast<float*>(memory_.data() + sheets_.OffsetOf(state, layer));
}

void HostStateStore::CopyPage(PageId from, PageId to) {
  std::memmove(State(to, 0), State(from, 0), geometry_.StateBytes());
}

void HostStateStore::Gather(const KvSlots& slots, DType /*dtype*/, void* host) const {
  std::memcpy(host, State(slots.pages[slots.first], slots.layer), sheets_.sheet_bytes);
}

void HostStateStore::Scatter(const KvSlots& slots, DType /*dtype*/, const void* host) {
  std::memcpy(State(slots.pages[slots.first], slots.layer), host, sheets_.sheet_bytes);
}

}  // namespace kvrelay
