#include "common/model/weight_holders.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

#include "common/base/check.h"
#include "kernels/quantized_slice.h"
#include "kernels/stacked_matrix.h"

namespace kvrelay {
namespace {

// Those rows and columns of `whole`. If they are not consecutive in memory, they are copied to a
// new element of `copies`.
HostMatrix SliceOf(const HostMatrix& whole, IndexRun rows, IndexRun cols,
                   std::deque<std::vector<std::byte>>& copies) {
  HostMatrix slice{nullptr, whole.dtype, rows.count, cols.count, whole.transposed};
  const auto [outer, inner] = whole.transposed ? std::pair(cols, rows) : std::pair(rows, cols);
  const size_t element_bytes = SizeOf(whole.dtype), line_bytes = inner.count * element_bytes;
  const size_t stride = (whole.transposed ? whole.num_rows : whole.num_cols) * element_bytes;
  const std::byte* const first = static_cast<const std::byte*>(whole.data) + outer.first * stride +
                                 inner.first * element_bytes;
  slice.data = first;
  if (line_bytes == stride) return slice;
  std::vector<std::byte>& copy = copies.emplace_back(outer.count * line_bytes);
  for (size_t line = 0; line < outer.count; ++line) {
    std::memcpy(&copy[line * line_bytes], first + line * stride, line_bytes);
  }
  slice.data = copy.data();
  return slice;
}

}  // namespace

void PutVector(const WeightRequest& request, std::span<const float> values,
               std::span<const WeightHolder> holders) {
  int num_rows = 0;
  for (const WantedTensor& tensor : request.tensors) num_rows += static_cast<int>(tensor.shape[0]);
  const int num_cols = static_cast<int>(values.size()) / num_rows;
  for (const auto& [own, backend, shard] : holders) {
    const std::vector<IndexRun> own_cols = RunsOfShard(request.cut.cols, num_cols, shard);
    std::vector<float> kept;
    for (const IndexRun rows : RunsOfShard(request.cut.rows, num_rows, shard)) {
      for (int row = rows.first; row < rows.first + rows.count; ++row) {
        for (const IndexRun cols : own_cols) {
          const std::span run = values.subspan(size_t{1} * row * num_cols + cols.first, cols.count);
          kept.insert(kept.end(), run.begin(), run.end());
        }
      }
    }
    if (request.cut.is_added_once && shard.index > 0) std::ranges::fill(kept, 0);
    if (own->host_vector != nullptr) {
      *own->host_vector = std::move(kept);
    } else {
      *own->vector = backend->Upload(kept);
    }
  }
}

std::vector<IndexRun> MatrixFiller::RowsAmong(int first, int count, Shard shard) const {
  std::vector<IndexRun> among;
  for (const IndexRun run : RunsOfShard(cut_.rows, first + count, shard)) {
    const int begin = std::max(run.first, first);
    const int end = std::min(run.first + run.count, first + count);
    if (begin < end) among.push_back({begin - first, end - begin});
  }
  return among;
}

void MatrixFiller::Add(std::span<const HostMatrix> parts) {
  for (size_t i = 0; i < holders_.size(); ++i) {
    const Shard shard = holders_[i].shard;
    const IndexRun cols = RunsOfShard(cut_.cols, parts.front().num_cols, shard).front();
    std::vector<HostMatrix> slices;
    std::deque<std::vector<std::byte>> copies;
    int first = num_added_rows_;
    for (const HostMatrix& part : parts) {
      for (const IndexRun rows : RowsAmong(first, part.num_rows, shard)) {
        slices.push_back(SliceOf(part, rows, cols, copies));
      }
      first += part.num_rows;
    }
    if (!slices.empty()) parts_[i].push_back(holders_[i].backend->PackMatrix(slices));
  }
  for (const HostMatrix& part : parts) num_added_rows_ += part.num_rows;
}

void MatrixFiller::Add(const QuantizedMatrix& matrix) {
  for (size_t i = 0; i < holders_.size(); ++i) {
    const Shard shard = holders_[i].shard;
    const IndexRun cols = RunsOfShard(cut_.cols, matrix.num_cols, shard).front();
    const std::vector<IndexRun> runs = RowsAmong(num_added_rows_, matrix.num_rows, shard);
    QuantizedMatrix own = matrix;
    own.num_rows = 0;
    for (const IndexRun rows : runs) own.num_rows += rows.count;
    if (own.num_rows == 0) continue;
    own.num_cols = cols.count;
    if (own.num_cols < matrix.num_cols) {
      KVRELAY_CHECK(matrix.input_order.empty());
      own.encoding = EncodingOfSlices(matrix.encoding, own.num_cols).value();
    }
    std::vector<std::byte> bytes;
    if (own.num_rows < matrix.num_rows || own.num_cols < matrix.num_cols) {
      bytes.resize(own.size_bytes());
      own.data = bytes.data();
      int next_row = 0;
      for (const IndexRun rows : runs) {
        CopySlice(matrix, {rows.first, rows.count, cols.first}, own, next_row, bytes.data());
        next_row += rows.count;
      }
    }
    parts_[i].push_back(holders_[i].backend->PackQuantized(own));
  }
  num_added_rows_ += matrix.num_rows;
}

void MatrixFiller::Finish() && {
  for (size_t i = 0; i < holders_.size(); ++i) {
    *holders_[i].request->matrix = parts_[i].size() == 1
                                       ? std::move(parts_[i].front())
                                       : std::make_unique<StackedMatrix>(std::move(parts_[i]));
  }
}

}  // namespace kvrelay
