#include "kernels/quantized_slice.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace kvrelay {
namespace {

// Where in a panel a block's header is, and where its codes are.
int64_t HeaderOffset(const BlockEncoding& encoding, int block) {
  return int64_t{block / encoding.superblock_size} * encoding.superblock_bytes();
}
int64_t CodesOffset(const BlockEncoding& encoding, int block) {
  return HeaderOffset(encoding, block) + encoding.header_bytes() +
         block % encoding.superblock_size * CodeBytes(encoding.codes);
}

// Consecutive outputs that lie in one panel on each side of a copy.
struct OutputRun {
  int from;
  int to;
  int count;

  // Copies their elements in `size_bytes` of arrays, each of which has an element for every output.
  void Copy(const std::byte* source, std::byte* target, int size_bytes, int element_bytes) const {
    if (count == kBlockOutputs) return void(std::memcpy(target, source, size_bytes));
    for (int offset = 0; offset < size_bytes; offset += kBlockOutputs * element_bytes) {
      std::memcpy(target + offset + to * element_bytes, source + offset + from * element_bytes,
                  size_t{1} * count * element_bytes);
    }
  }

  void CopyHeader(const BlockEncoding& encoding, const std::byte* source, std::byte* target) const {
    const int offsets = encoding.offsets_start(), factors = encoding.factors_start();
    Copy(source, target, offsets, encoding.scale_bytes());
    Copy(source + offsets, target + offsets, factors - offsets, encoding.offset_bytes());
    Copy(source + factors, target + factors, encoding.header_bytes() - factors, sizeof(uint32_t));
  }
};

}  // namespace

std::optional<BlockEncoding> EncodingOfSlices(BlockEncoding encoding, int num_cols) {
  // Without factors, a superblock can be cut into smaller ones with the same header.
  const int size = std::gcd(encoding.superblock_size, num_cols / kBlockInputs);
  if (num_cols % kBlockInputs != 0 || (encoding.has_factors && size < encoding.superblock_size)) {
    return std::nullopt;
  }
  encoding.superblock_size = size;
  return encoding;
}

void CopySlice(const QuantizedMatrix& from, const QuantizedSlice& slice, const QuantizedMatrix& to,
               int first_row, std::byte* data) {
  const Codes codes = to.encoding.codes;
  for (int done = 0; done < slice.num_rows;) {
    const int from_row = slice.first_row + done, to_row = first_row + done;
    OutputRun run{from_row % kBlockOutputs, to_row % kBlockOutputs, slice.num_rows - done};
    run.count = std::min(run.count, kBlockOutputs - std::max(run.from, run.to));
    const std::byte* const source = from.data + from_row / kBlockOutputs * from.panel_bytes();
    std::byte* const target = data + to_row / kBlockOutputs * to.panel_bytes();
    for (int block = 0; block < to.num_blocks(); ++block) {
      const int from_block = slice.first_col / kBlockInputs + block;
      if (block % to.encoding.superblock_size == 0) {
        run.CopyHeader(to.encoding, source + HeaderOffset(from.encoding, from_block),
                       target + HeaderOffset(to.encoding, block));
      }
      run.Copy(source + CodesOffset(from.encoding, from_block),
               target + CodesOffset(to.encoding, block), CodeBytes(codes),
               codes == Codes::kFp8 ? 1 : kQuadInputs);
    }
    done += run.count;
  }
}

}  // namespace kvrelay
