#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "common/model/batch.h"
#include "common/model/config.h"
#include "kernels/backend.h"

namespace kvrelay {

// The kernels that write and read what some consecutive layers keep from token to token: an
// Attention or a Recurrence for each shape of layer, with and without a sliding window. Each works
// on a store of its own, and numbers its layers from 0 as that store does. The methods here take
// the model's numbers.
class CacheKernels {
 public:
  // Returns the store that holds exactly `layers`, in this order.
  using StoreOf = absl::FunctionRef<KvStore&(std::span<const int> layers)>;

  // `sinks_of` gives a layer's part of AttentionSpec::sinks.
  CacheKernels(const DecoderConfig& config, Backend& backend, int first_layer, int end_layer,
               absl::FunctionRef<std::span<const float>(int layer)> sinks_of);
  CacheKernels(CacheKernels&&) = delete;

  void Reserve(const PassLimits& limits);

  // Call one of these before each pass. `batch` and the stores must stay valid until its end. The
  // first is for a pool that CreateKvStore() has made for the same split.
  void Plan(const Batch& batch, KvStore& pool);
  void Plan(const Batch& batch, StoreOf store_of);

  // The kernel for a layer, and the layer's number there. For a layer that attends to the KV of
  // another, it is the other's number.
  std::pair<Attention&, int> AttentionOf(int layer) const;
  std::pair<Recurrence&, int> RecurrenceOf(int layer) const;

  // Waits until the device has written what `layer` keeps, or reads from another.
  void AwaitStored(int layer) const;

 private:
  struct Group {
    LayerShape shape;
    bool is_windowed;
    std::vector<int> layers = {};
    // It has one of these two.
    std::unique_ptr<Attention> attention = nullptr;
    std::unique_ptr<Recurrence> recurrence = nullptr;
  };
  struct Place {
    int group = 0;
    int index = 0;  // Into Group::layers.
  };

  // Adds `layer` to the group of its kind, unless it is there already.
  Place Join(int layer, const LayerShape& shape, bool is_windowed);

  std::vector<Group> groups_;
  std::vector<Place> places_;  // [layer of the model]
  // The kernels refer to these until the next plan.
  PagedBatch paged_;
  PagedBatch windowed_;
  StateBatch states_;
};

// The spec of all of a model's layers, with the heads of the first that has attention. Sinks are
// weights, and so are left out.
AttentionSpec AttentionSpecOf(const DecoderConfig& config);

}  // namespace kvrelay
