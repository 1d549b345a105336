#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "common/model/calibration/calibrate.h"
#include "common/model/planned_decoder.h"
#include "common/model/weight_cache.h"

namespace kvrelay {

// Supplies a decoder's int4 projections, from the weight cache if it can, and otherwise by
// calibrating. Workers that share the cache take turns, so only the first calibrates.
class Int4Projections {
 public:
  // Puts a matrix on its back end, and into its request.
  using Pack = std::function<absl::Status(const WeightRequest&, const QuantizedMatrix&)>;

  // `digest` covers all of the checkpoint. `planned` and `cache` must outlive this object.
  Int4Projections(const PlannedDecoder& planned, const WeightsDigest& digest, WeightCache& cache,
                  Pack pack);

  // Calibrates if the cache lacks any projection. Call it before other weights take up memory.
  absl::Status CalibrateUnlessCached();

  // Fills one of the plan's projections, unless that has been done.
  absl::Status Fill(const WeightRequest& request);

  // A few hex digits that depend on every byte of the projections, once all are filled.
  std::string DigestOfBytes() const;

 private:
  bool IsCached() const;
  // Fills the projections that are still empty. With `leaves_cached`, those that reach the cache
  // are left to Fill(). All workers then pack their weights in one order, and so can share their
  // memory.
  absl::Status RunCalibration(bool leaves_cached);
  absl::Status Take(const WeightRequest& request, const QuantizedMatrix& matrix);

  const PlannedDecoder& planned_;
  CalibrationFiles files_;
  const Pack pack_;
  // The projections, by their names in the cache.
  std::map<std::string, const WeightRequest*> requests_;
  // The hashes of those that are filled, by the same names.
  std::map<std::string, uint64_t> hashes_;
};

}  // namespace kvrelay
