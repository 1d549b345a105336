#include "common/model/quantized/module.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>

#include "common/base/status.h"
#include "common/base/units.h"

namespace kvrelay {
namespace {

using Layout = PackedIntegers::Layout;

constexpr int kWordBytes = sizeof(uint32_t);

// The same integers in a layout in which an output's lie together, held by `storage`.
PackedIntegers Untransposed(PackedIntegers integers, std::vector<uint32_t>& storage) {
  if (integers.layout == Layout::kRows || integers.layout == Layout::kColumns) return integers;
  const int64_t width = integers.row_bytes / kWordBytes;
  const int64_t height = std::ssize(integers.bytes) / integers.row_bytes;
  storage.resize(width * height);
  constexpr int64_t kBand = 16;  // Words in a cache line.
  for (int64_t band = 0; band < height; band += kBand) {
    for (int64_t col = 0; col < width; ++col) {
      for (int64_t row = band; row < std::min(band + kBand, height); ++row) {
        storage[col * height + row] = WordAt(integers.bytes, row * width + col);
      }
    }
  }
  integers.bytes = {reinterpret_cast<const char*>(storage.data()), storage.size() * kWordBytes};
  integers.row_bytes = height * kWordBytes;
  return integers;
}

// The place of an output among the eight of a word.
int AwqPlace(int64_t output) { return static_cast<int>(output % 8 / 2 + output % 2 * 4); }

// Reads the codes of a module, in the order of its inputs.
class CodeReader {
 public:
  explicit CodeReader(const QuantizedModule& module)
      : weights_(Untransposed(module.weights, storage_)),
        num_cols_(module.num_cols),
        // Only FP8's and signed bytes are already what kernels/block_encoding.h calls codes.
        flip_(module.codes == Codes::kInt8 && !weights_.is_signed ? 0x80 : 0) {}

  void Read(int row, uint8_t* __restrict codes) const {
    const int num_cols = num_cols_;
    const int64_t stored_row = weights_.layout == Layout::kAwq ? row / 8 : row;
    const auto* __restrict bytes =
        reinterpret_cast<const uint8_t*>(weights_.bytes.data()) + stored_row * weights_.row_bytes;
    if (weights_.layout == Layout::kAwq) {
      const int place = AwqPlace(row);
      for (int64_t col = 0; col < num_cols; ++col) {
        codes[col] = bytes[col * kWordBytes + place / 2] >> place % 2 * 4 & 15;
      }
    } else if (weights_.bits == 4) {
      for (int64_t pair = 0; pair < (num_cols + 1) / 2; ++pair) {
        codes[2 * pair] = bytes[pair] & 15;
        codes[2 * pair + 1] = bytes[pair] >> 4;
      }
    } else {
      for (int col = 0; col < num_cols; ++col) codes[col] = bytes[col] ^ flip_;
    }
  }

 private:
  std::vector<uint32_t> storage_;
  const PackedIntegers weights_;
  const int num_cols_;
  const uint8_t flip_;
};

bool AreInOrder(std::string_view groups) {
  for (int64_t input = 1; input < std::ssize(groups) / kWordBytes; ++input) {
    if (WordAt(groups, input) < WordAt(groups, input - 1)) return false;
  }
  return true;
}

// The inputs by group, or nothing if that is their own order.
std::vector<int32_t> InputsByGroup(std::string_view groups) {
  if (AreInOrder(groups)) return {};
  std::vector<int32_t> order(groups.size() / kWordBytes);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t input) { return WordAt(groups, input); });
  return order;
}

// A superblock has one scale, so it must lie within a group.
int SuperblockSize(const QuantizedModule& module) {
  const int num_blocks = static_cast<int>(CeilDiv(module.num_cols, kBlockInputs));
  if (module.scales.width >= module.num_cols) return std::min(num_blocks, kMaxSuperblockSize);
  return std::gcd(module.scales.width / kBlockInputs, kMaxSuperblockSize);
}

void ReadScales(const QuantizedModule& module, int row, QuantizedRow& out) {
  const ScaleGrid& grid = module.scales;
  const int scale_bytes = out.encoding.scale_bytes();
  for (int64_t index = 0; index < std::ssize(out.scales); ++index) {
    const int64_t group = index * out.encoding.superblock_size * kBlockInputs / grid.width;
    const int64_t element = row / grid.height * grid.row_stride + group * grid.group_stride;
    std::memcpy(&out.scales[index], &grid.bytes[element * scale_bytes], scale_bytes);
    if (!out.encoding.has_offsets()) continue;
    // Codes of four bits are unsigned, and those of eight are signed.
    const PackedIntegers& zero_points = module.zero_points;
    const int level =
        zero_points.ZeroPoint(row / grid.height, group) - (1 << (zero_points.bits - 1));
    out.offsets[index] = static_cast<uint8_t>(level + (module.codes == Codes::kInt4 ? 8 : 0));
  }
}

}  // namespace

uint32_t WordAt(std::string_view bytes, int64_t index) {
  uint32_t word = 0;
  std::memcpy(&word, &bytes[index * kWordBytes], kWordBytes);
  return word;
}

int PackedIntegers::ZeroPoint(int64_t output, int64_t index) const {
  const int per_word = 32 / bits, mask = (1 << bits) - 1;
  if (layout == Layout::kRows) {
    return static_cast<uint8_t>(bytes[output * row_bytes + index]) ^ 0x80;
  }
  const int64_t row_words = row_bytes / kWordBytes;
  uint32_t word = WordAt(bytes, layout == Layout::kColumns ? output / per_word * row_words + index
                                                           : index * row_words + output / per_word);
  if (is_less_one) word += UINT32_MAX / mask;
  const int64_t place = layout == Layout::kAwq ? AwqPlace(output) : output % per_word;
  return static_cast<int>(word >> place * bits & mask);
}

TensorInfo QuantizedModule::Info() const {
  const BlockEncoding encoding{
      .codes = codes,
      .scale_type = scales.type,
      .offsets = zero_points.bytes.empty() ? Offsets::kNone : Offsets::kZeroPoints,
      .superblock_size = SuperblockSize(*this)};
  const std::string type = codes == Codes::kFp8   ? "fp8"
                           : codes == Codes::kFp4 ? "fp4"
                                                  : Cat("int", PlanesOf(codes).bits());
  // What shares a scale, in outputs by inputs.
  const auto extent = [](int size, int all) { return size >= all ? "all" : Cat(size); };
  return {{.name = Cat(scheme, "_", type, "_", extent(scales.height, num_rows), "x",
                       extent(scales.width, num_cols)),
           .blocks = encoding,
           .has_input_order = !AreInOrder(groups),
           .allows_fp8_inputs = allows_fp8_inputs},
          {num_rows, num_cols}};
}

std::vector<std::string_view> QuantizedModule::StoredBytes() const {
  return {weights.bytes, scales.bytes, zero_points.bytes, groups};
}

QuantizedRows QuantizedModule::Open() const {
  std::vector<int32_t> order = InputsByGroup(groups);
  auto read = [this, reader = std::make_shared<CodeReader>(*this), order,
               unordered = std::vector<uint8_t>()](int row, QuantizedRow& out) mutable {
    ReadScales(*this, row, out);
    if (order.empty()) return reader->Read(row, out.codes.data());
    unordered.resize(out.codes.size());
    reader->Read(row, unordered.data());
    for (int col = 0; col < num_cols; ++col) out.codes[col] = unordered[order[col]];
  };
  return {std::move(read), std::move(order)};
}

}  // namespace kvrelay
