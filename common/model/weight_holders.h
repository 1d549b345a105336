// Hands a request's weights to the back ends that hold them, each its own shard.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "common/model/weight_plan.h"
#include "kernels/backend.h"

namespace kvrelay {

// A back end that gets a shard of a request's weights. With one rank, it gets all of them, and
// `request` is that request itself. Otherwise it is the request's twin in the rank's own decoder.
struct WeightHolder {
  const WeightRequest* request;
  Backend* backend;
  Shard shard = {};
};

// Fills the holders of a vector from all of its `values`.
void PutVector(const WeightRequest& request, std::span<const float> values,
               std::span<const WeightHolder> holders);

// Fills the holders of a matrix, which may consist of rows in several encodings.
class MatrixFiller {
 public:
  // The arguments must outlive the filler. The matrix must be one that CheckCuts() has passed.
  MatrixFiller(const WeightRequest& request, std::span<const WeightHolder> holders)
      : cut_(request.cut), holders_(holders), parts_(holders.size()) {}

  // Each takes the next rows of the whole matrix. All of `parts` must have one type.
  void Add(std::span<const HostMatrix> parts);
  void Add(const QuantizedMatrix& matrix);

  // A holder that got rows from several calls gets a StackedMatrix.
  void Finish() &&;

 private:
  // The rows of `shard` among `count` that start at `first`, counted from there.
  std::vector<IndexRun> RowsAmong(int first, int count, Shard shard) const;

  const WeightCut& cut_;
  const std::span<const WeightHolder> holders_;
  std::vector<std::vector<std::unique_ptr<Matrix>>> parts_;  // [holder]
  int num_added_rows_ = 0;
};

}  // namespace kvrelay
