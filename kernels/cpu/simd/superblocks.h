// Reads the codes and the scales of quantised weights, which block_encoding.h describes, into
// vectors. A lane is one output.
//
// A kernel is compiled for each BlockKind. What else an encoding may choose concerns only the
// header of a superblock, and is decided as that is read.
#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>

#include "kernels/block_encoding.h"
#include "kernels/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace kvrelay::HWY_NAMESPACE {

using IntTag = hn::RebindToSigned<FloatTag>;
using Ints = hn::Vec<IntTag>;

inline constexpr IntTag kInts;
inline constexpr int kBlockVectors = kBlockOutputs / kLanes;

enum class Headers {
  kAny,  // Without offsets.
  kWithOffsets,
  // One for each block, with nothing but the usual type of scale. Such a header is read so often
  // that it pays to know its layout at compile time.
  kPlain,
};

template <Codes kOwnCodes, Headers kHeaders = Headers::kAny>
struct BlockKind {
  static constexpr Codes kCodes = kOwnCodes;
  static constexpr bool kHasOffsets = kHeaders == Headers::kWithOffsets;
  static constexpr bool kIsPlain = kHeaders == Headers::kPlain;
  // The simplest encoding of this kind. If the kind is plain, it is the only one.
  static constexpr BlockEncoding kSimplest = {
      kCodes, kCodes == Codes::kFp4 ? ScaleType::kPowerOfTwo : ScaleType::kF16,
      kHasOffsets ? Offsets::kMins : Offsets::kNone};

  static constexpr int kGroups = GroupsPerBlock(kCodes);
  static constexpr int kCodeBytes = CodeBytes(kCodes);
  static constexpr Planes kPlanes = PlanesOf(kCodes);
  static constexpr bool kHasTable = kCodes == Codes::kIq4 || kCodes == Codes::kFp4;

  // LoadQuad() gives signed bytes, or else small unsigned ones that are kBias above their levels.
  static constexpr bool kIsSigned = kCodes == Codes::kInt8 || kCodes == Codes::kIq4;
  static constexpr int kBias = kCodes == Codes::kFp4 ? 12 : kSimplest.code_bias();
  static constexpr int kLargestByte = kCodes == Codes::kFp4 ? 24 : (1 << kPlanes.bits()) - 1;
};

// Calls Action::Run<Kind>(arguments...) with the first of these kinds that suits `encoding`.
template <class Action, class Kind, class... Others, class... Arguments>
void WithFirstKind(const BlockEncoding& encoding, const Arguments&... arguments) {
  const bool suits = Kind::kIsPlain ? encoding == Kind::kSimplest
                                    : encoding.codes == Kind::kCodes &&
                                          encoding.has_offsets() == Kind::kHasOffsets;
  if (suits) return Action::template Run<Kind>(arguments...);
  if constexpr (sizeof...(Others) > 0)
    return WithFirstKind<Action, Others...>(encoding, arguments...);
  std::abort();  // No reader makes such an encoding.
}

using PlainInt4 = BlockKind<Codes::kInt4, Headers::kPlain>;
using PlainInt8 = BlockKind<Codes::kInt8, Headers::kPlain>;

// The same for all the kinds that have kernels.
template <class Action, class... Arguments>
void WithBlockKind(const BlockEncoding& encoding, const Arguments&... arguments) {
  WithFirstKind<Action, PlainInt4, PlainInt8, BlockKind<Codes::kInt5, Headers::kPlain>,
                BlockKind<Codes::kFp4, Headers::kPlain>,
                BlockKind<Codes::kInt2, Headers::kWithOffsets>,
                BlockKind<Codes::kInt4, Headers::kWithOffsets>,
                BlockKind<Codes::kInt5, Headers::kWithOffsets>,
                BlockKind<Codes::kInt8, Headers::kWithOffsets>, BlockKind<Codes::kInt3>,
                BlockKind<Codes::kInt4>, BlockKind<Codes::kInt6>, BlockKind<Codes::kInt8>,
                BlockKind<Codes::kIq4>, BlockKind<Codes::kFp8>>(encoding, arguments...);
}

// Vector v of one row of a plane, or of one row of factor words.
HWY_INLINE hn::Vec<WordTag> LoadRow(const std::byte* rows, int row, int v) {
  return hn::LoadU(kWords,
                   reinterpret_cast<const uint32_t*>(rows) + row * kBlockOutputs + v * kLanes);
}

// Moves bits up or, if `count` is negative, down. It is a constant once the loops are unrolled.
HWY_INLINE hn::Vec<WordTag> Shifted(hn::Vec<WordTag> words, int count) {
  if (count == 0) return words;
  return count > 0 ? hn::ShiftLeftSame(words, count) : hn::ShiftRightSame(words, -count);
}

// One quad's bits of a plane, moved to kFirstBit of each byte.
template <int kBits, int kFirstBit = 0>
HWY_INLINE hn::Vec<WordTag> LoadPlane(const std::byte* plane, int quad, int v) {
  const auto row = LoadRow(plane, quad * kBits / 8, v);
  if constexpr (kBits == 8) return row;
  return hn::And(Shifted(row, kFirstBit - quad * kBits % 8),
                 hn::Set(kWords, 0x01010101U * ((1U << kBits) - 1) << kFirstBit));
}

template <class Kind>
constexpr std::array<int8_t, 16> ByteTable() {
  std::array<int8_t, 16> table{};
  for (int code = 0; code < 16; ++code) {
    table[code] = static_cast<int8_t>(TableLevel(Kind::kCodes, code) + Kind::kBias);
  }
  return table;
}

// The levels of a quad, as the bytes that the BlockKind describes.
template <class Kind>
HWY_INLINE Ints LoadQuad(const std::byte* codes, int quad, int v) {
  constexpr Planes kPlanes = Kind::kPlanes;
  auto words = LoadPlane<kPlanes.low_bits>(codes, quad, v);
  if constexpr (kPlanes.high_bits > 0) {
    words = hn::Or(words, LoadPlane<kPlanes.high_bits, kPlanes.low_bits>(
                              codes + kPlanes.low_bits * kQuadBytes, quad, v));
  }
  if constexpr (Kind::kHasTable) {
    const hn::Repartition<int8_t, FloatTag> bytes;
    alignas(16) static constexpr std::array<int8_t, 16> kTable = ByteTable<Kind>();
    return hn::BitCast(kInts, hn::TableLookupBytes(hn::LoadDup128(bytes, kTable.data()),
                                                   hn::BitCast(bytes, words)));
  }
  return hn::BitCast(kInts, words);
}

template <class Byte>
HWY_INLINE Ints LoadBytesAsInts(const std::byte* source) {
  return hn::PromoteTo(
      kInts, hn::LoadU(hn::Rebind<Byte, FloatTag>(), reinterpret_cast<const Byte*>(source)));
}

HWY_INLINE Vec LoadScales(ScaleType type, const std::byte* header, int v) {
  if (type == ScaleType::kF16) return LoadWidened<DType::kF16>(header + 2 * v * kLanes);
  if (type == ScaleType::kBF16) return LoadWidened<DType::kBF16>(header + 2 * v * kLanes);
  if (type == ScaleType::kF32) return LoadWidened<DType::kF32>(header + 4 * v * kLanes);
  // PowerOfTwoBits(), without a branch.
  const Ints bytes = LoadBytesAsInts<uint8_t>(header + v * kLanes), one = hn::Set(kInts, 1);
  return hn::BitCast(kFloats, hn::Max(hn::ShiftLeft<23>(hn::Sub(bytes, one)),
                                      hn::ShiftLeft<21>(hn::Add(bytes, one))));
}

// Walks along a panel, and holds the scales of the superblock that it has reached. A group's
// weights are scale * level + min: a zero point has become a min.
template <class Kind>
class SuperblockReader {
 public:
  HWY_INLINE explicit SuperblockReader(const BlockEncoding& encoding)
      : encoding_(encoding),
        offsets_start_(encoding.offsets_start()),
        factors_start_(encoding.factors_start()),
        header_bytes_(encoding.header_bytes()) {}

  int superblock_size() const { return encoding().superblock_size; }
  // The blocks of the superblock that starts with block `first` of a panel's `num_blocks`.
  int SizeFrom(int first, int num_blocks) const {
    return Kind::kIsPlain ? 1 : std::min(superblock_size(), num_blocks - first);
  }

  // As each part of the superblock is read, the bytes `prefetch_bytes` further on are prefetched.
  HWY_INLINE void Read(const std::byte* header, int64_t prefetch_bytes) {
    prefetch_bytes_ = prefetch_bytes;
    const int header_bytes = Kind::kIsPlain ? Kind::kSimplest.header_bytes() : header_bytes_;
    for (int offset = 0; offset < header_bytes; offset += kCacheLineBytes) {
      Prefetch<1>(AddressOf(header) + prefetch_bytes_ + offset);
    }
    codes_ = header + header_bytes;
    for (int v = 0; v < kBlockVectors; ++v) {
      const Vec scale = LoadScales(encoding().scale_type, header, v);
      const Vec min = Kind::kHasOffsets ? LoadMins(header + offsets_start_, scale, v) : scale;
      if (HasFactors()) {
        ApplyFactors(header + factors_start_, scale, min, v);
      } else {
        Store(scale, scales_[0] + v * kLanes);
        if constexpr (Kind::kHasOffsets) Store(min, mins_[0] + v * kLanes);
      }
    }
  }

  // The codes of one of the superblock's blocks.
  HWY_INLINE const std::byte* Visit(int block) const {
    const std::byte* const codes = codes_ + block * Kind::kCodeBytes;
    Prefetch<Kind::kCodeBytes>(AddressOf(codes) + prefetch_bytes_);
    return codes;
  }

  // Where the superblock ends, if it has this many blocks.
  const std::byte* End(int num_blocks) const { return codes_ + num_blocks * Kind::kCodeBytes; }

  // A value for each output.
  const float* scales(int block, int group) const { return scales_[IndexOf(block, group)]; }
  const float* mins(int block, int group) const { return mins_[IndexOf(block, group)]; }

 private:
  static constexpr int kMaxGroups = kMaxSuperblockSize * Kind::kGroups;

  const BlockEncoding& encoding() const { return Kind::kIsPlain ? Kind::kSimplest : encoding_; }

  // Only factors can tell two groups of a block apart.
  bool HasFactors() const {
    return Kind::kGroups > 1 || (Kind::kPlanes.bits() < 8 && encoding().has_factors);
  }
  int IndexOf(int block, int group) const {
    return HasFactors() ? block * Kind::kGroups + group : 0;
  }

  HWY_INLINE Vec LoadMins(const std::byte* offsets, Vec scale, int v) const {
    if (encoding_.offsets == Offsets::kMins) {
      return LoadWidened<DType::kF16>(offsets + 2 * v * kLanes);
    }
    const Ints zero_points = LoadBytesAsInts<int8_t>(offsets + v * kLanes);
    return hn::Mul(hn::Neg(scale), hn::ConvertTo(kFloats, zero_points));
  }

  // StoredFactor(), less its bias.
  static HWY_INLINE Vec LoadFactor(const std::byte* words, int index, int v) {
    constexpr int kBits = FactorBits(Kind::kCodes);
    const int word = index * kBits / 32, shift = index * kBits % 32;
    auto bits = Shifted(LoadRow(words, word, v), -shift);
    if (shift + kBits > 32) bits = hn::Or(bits, Shifted(LoadRow(words, word + 1, v), 32 - shift));
    const Ints stored = hn::BitCast(kInts, hn::And(bits, hn::Set(kWords, (1U << kBits) - 1)));
    return hn::ConvertTo(kFloats, hn::Sub(stored, hn::Set(kInts, Kind::kSimplest.factor_bias())));
  }

  HWY_INLINE void ApplyFactors(const std::byte* words, Vec scale, Vec min, int v) {
    KVRELAY_UNROLL
    for (int group = 0; group < kMaxGroups; ++group) {
      const int index = Kind::kHasOffsets ? 2 * group : group;
      Store(hn::Mul(scale, LoadFactor(words, index, v)), scales_[group] + v * kLanes);
      if constexpr (Kind::kHasOffsets) {
        Store(hn::Mul(min, LoadFactor(words, index + 1, v)), mins_[group] + v * kLanes);
      }
    }
  }

  HWY_ALIGN float scales_[kMaxGroups][kBlockOutputs];
  HWY_ALIGN float mins_[kMaxGroups][kBlockOutputs];
  const BlockEncoding encoding_;
  const int offsets_start_;
  const int factors_start_;
  const int header_bytes_;
  int64_t prefetch_bytes_ = 0;
  const std::byte* codes_ = nullptr;
};

// The scales and mins of one block in each of kPanels panels.
template <class Kind, int kPanels = 1>
struct BlockScales {
  static constexpr int kVectors = kPanels * kBlockVectors;

  HWY_INLINE BlockScales(const SuperblockReader<Kind>* readers, int block) {
    KVRELAY_UNROLL
    for (int i = 0; i < Kind::kGroups * kVectors; ++i) {
      const int group = i / kVectors, v = i % kVectors, first = v % kBlockVectors * kLanes;
      const SuperblockReader<Kind>& reader = readers[v / kBlockVectors];
      scales[group][v] = Load(reader.scales(block, group) + first);
      if constexpr (Kind::kHasOffsets) mins[group][v] = Load(reader.mins(block, group) + first);
    }
  }

  Vec scales[Kind::kGroups][kVectors];
  Vec mins[Kind::kGroups][kVectors];  // Unset if the kind has no offsets.
};

}  // namespace kvrelay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
