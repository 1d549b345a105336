#include "common/model/stored_matrix.h"

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "kernels/stacked_matrix.h"

namespace kvrelay {
namespace {

class MatrixPacker {
 public:
  MatrixPacker(const PlannedDecoder& planned, Backend& backend)
      : planned_(planned), backend_(backend) {}

  absl::StatusOr<std::unique_ptr<Matrix>> Pack(std::span<const RowRun> runs) {
    for (const RowRun& run : runs) {
      if (run.encoding.blocks && !readers_.contains(run.tensor)) {
        readers_[run.tensor] = planned_.names.OpenQuantized(run.tensor);
      }
    }
    std::vector<std::unique_ptr<Matrix>> parts;
    for (auto first = runs.begin(); first != runs.end();) {
      const auto end = std::find_if(first, runs.end(),
                                    [&](const RowRun& run) { return !AreAlike(*first, run); });
      KVRELAY_ASSIGN_OR_RETURN(parts.emplace_back(), PackAlike({first, end}));
      first = end;
    }
    if (parts.size() == 1) return std::move(parts.front());
    return std::make_unique<StackedMatrix>(std::move(parts));
  }

 private:
  bool AreAlike(const RowRun& a, const RowRun& b) const {
    if (!a.encoding.blocks) return a.encoding.float_type == b.encoding.float_type;
    return a.encoding.blocks == b.encoding.blocks &&
           readers_.at(a.tensor).input_order == readers_.at(b.tensor).input_order;
  }

  absl::StatusOr<std::unique_ptr<Matrix>> PackAlike(std::span<const RowRun> runs) {
    const RowRun& first = runs.front();
    if (!first.encoding.blocks) return backend_.PackMatrix(planned_.Read(runs));

    QuantizedMatrix matrix{.encoding = *first.encoding.blocks,
                           .num_cols = first.num_cols,
                           .input_order = readers_.at(first.tensor).input_order};
    for (const RowRun& run : runs) matrix.num_rows += run.num_rows;
    std::vector<std::byte> bytes(matrix.size_bytes());
    QuantizedRow row(matrix.encoding, matrix.num_cols);
    int next_row = 0;
    for (const RowRun& run : runs) {
      const QuantizedRows& reader = readers_.at(run.tensor);
      for (int index = run.first_row; index < run.first_row + run.num_rows; ++index) {
        reader.read(index, row);
        if (!row.IsFinite()) {
          return Error(absl::StatusCode::kDataLoss, "tensor ", run.tensor, " has an infinity or a ",
                       "NaN in row ", index, "; fetch the file again, or use another");
        }
        row.PackInto(bytes.data(), next_row++);
      }
    }
    matrix.data = bytes.data();
    return backend_.PackQuantized(matrix);
  }

  const PlannedDecoder& planned_;
  Backend& backend_;
  std::map<std::string, QuantizedRows> readers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Matrix>> PackAsStored(const PlannedDecoder& planned,
                                                     const WeightRequest& request,
                                                     Backend& backend) {
  return MatrixPacker(planned, backend).Pack(planned.RunsOf(request));
}

int64_t BytesAsStored(const PlannedDecoder& planned, const WeightRequest& request) {
  int64_t size_bytes = 0;
  for (const RowRun& run : planned.RunsOf(request)) {
    const WeightEncoding& encoding = run.encoding;
    size_bytes += encoding.blocks
                      ? QuantizedMatrix{*encoding.blocks, run.num_rows, run.num_cols}.size_bytes()
                      : int64_t{run.num_rows} * run.num_cols * SizeOf(*encoding.float_type);
  }
  return size_bytes;
}

}  // namespace kvrelay
