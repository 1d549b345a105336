#include "common/model/stored_matrix.h"

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/base/status.h"

namespace kvrelay {
namespace {

class MatrixPacker {
 public:
  MatrixPacker(const PlannedDecoder& planned, MatrixFiller& filler)
      : planned_(planned), filler_(filler) {}

  absl::Status Pack(std::span<const RowRun> runs) {
    for (const RowRun& run : runs) {
      if (run.encoding.blocks && !readers_.contains(run.tensor)) {
        readers_[run.tensor] = planned_.names.OpenQuantized(run.tensor);
      }
    }
    for (auto first = runs.begin(); first != runs.end();) {
      const auto end = std::find_if(first, runs.end(),
                                    [&](const RowRun& run) { return !AreAlike(*first, run); });
      KVRELAY_RETURN_IF_ERROR(PackAlike({first, end}));
      first = end;
    }
    return absl::OkStatus();
  }

 private:
  bool AreAlike(const RowRun& a, const RowRun& b) const {
    if (!a.encoding.blocks) return a.encoding.float_type == b.encoding.float_type;
    return a.encoding.blocks == b.encoding.blocks &&
           a.encoding.allows_fp8_inputs == b.encoding.allows_fp8_inputs &&
           readers_.at(a.tensor).input_order == readers_.at(b.tensor).input_order;
  }

  absl::Status PackAlike(std::span<const RowRun> runs) {
    const RowRun& first = runs.front();
    if (!first.encoding.blocks) {
      filler_.Add(planned_.Read(runs));
      return absl::OkStatus();
    }

    QuantizedMatrix matrix{.encoding = *first.encoding.blocks,
                           .num_cols = first.num_cols,
                           .input_order = readers_.at(first.tensor).input_order,
                           .allows_fp8_inputs = first.encoding.allows_fp8_inputs};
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
    filler_.Add(matrix);
    return absl::OkStatus();
  }

  const PlannedDecoder& planned_;
  MatrixFiller& filler_;
  std::map<std::string, QuantizedRows> readers_;
};

}  // namespace

absl::Status PackAsStored(const PlannedDecoder& planned, const WeightRequest& request,
                          std::span<const WeightHolder> holders) {
  MatrixFiller filler(request, holders);
  KVRELAY_RETURN_IF_ERROR(MatrixPacker(planned, filler).Pack(planned.RunsOf(request)));
  std::move(filler).Finish();
  return absl::OkStatus();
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
