#include "common/format/gguf/types.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "common/base/status.h"

namespace kvrelay::gguf {
namespace {

constexpr int kLargeUnit = kMaxSuperblockSize * kBlockInputs;

uint16_t Half(const uint8_t* bytes) { return bytes[0] | bytes[1] << 8; }

// Most types spread small codes over bytes in one way: a run of kRun bytes holds the first kRun
// codes in its lowest kBits, the next kRun in the bits above those, and so on; and then the next
// run begins. This adds such a field to each of kCount codes, as their bits from `first_bit` up.
template <int kCount, int kBits, int kRun>
void AddFields(const uint8_t* __restrict bytes, int first_bit, uint8_t* __restrict codes) {
  constexpr int kFields = 8 / kBits;
  for (int run = 0; run < kCount / kRun; ++run) {
    const uint8_t* const source = bytes + run / kFields * kRun;
    const int shift = run % kFields * kBits;
    for (int i = 0; i < kRun; ++i) {
      codes[run * kRun + i] |= (source[i] >> shift & ((1 << kBits) - 1)) << first_bit;
    }
  }
}

uint8_t* CodesOf(QuantizedRow& row, int index) {
  return &row.codes[size_t{1} * index * row.encoding.superblock_size * kBlockInputs];
}
uint8_t* FactorsOf(QuantizedRow& row, int index) {
  return &row.factors[size_t{1} * index * row.encoding.num_factors()];
}

// Each reader's comment lists the parts of a unit, with their sizes in bytes.

// Scale 2, codes 32.
void ReadQ8(const uint8_t* unit, int index, QuantizedRow& row) {
  row.scales[index] = Half(unit);
  std::memcpy(CodesOf(row, index), unit + 2, kBlockInputs);
}

// Scale 2, a min 2 if the type ends in _1, fifth bits 4 if it has those, low bits 16.
template <bool kHasMin, bool kHasFifthBits>
void ReadSmall(const uint8_t* unit, int index, QuantizedRow& row) {
  row.scales[index] = Half(unit);
  if constexpr (kHasMin) row.offsets[index] = Half(unit + 2);
  const uint8_t* const rest = unit + (kHasMin ? 4 : 2);
  if constexpr (kHasFifthBits) AddFields<32, 1, 1>(rest, 4, CodesOf(row, index));
  AddFields<32, 4, 16>(rest + (kHasFifthBits ? 4 : 0), 0, CodesOf(row, index));
}

// Exponent 1, codes 16.
void ReadMxfp4(const uint8_t* unit, int index, QuantizedRow& row) {
  row.scales[index] = unit[0];
  AddFields<32, 4, 16>(unit + 1, 0, CodesOf(row, index));
}

// K-quants subtract their mins, and block_encoding.h adds them.
uint16_t NegatedHalf(const uint8_t* bytes) { return Half(bytes) ^ 0x8000; }

// Pairs of factors 16, codes 64, scale 2, min 2.
void ReadQ2K(const uint8_t* unit, int index, QuantizedRow& row) {
  AddFields<32, 4, 1>(unit, 0, FactorsOf(row, index));
  AddFields<kLargeUnit, 2, 32>(unit + 16, 0, CodesOf(row, index));
  row.scales[index] = Half(unit + 80);
  row.offsets[index] = NegatedHalf(unit + 82);
}

// Third bits 32, low bits 64, the factors' low bits 8 and high bits 4, scale 2.
void ReadQ3K(const uint8_t* unit, int index, QuantizedRow& row) {
  AddFields<kLargeUnit, 1, 32>(unit, 2, CodesOf(row, index));
  AddFields<kLargeUnit, 2, 32>(unit + 32, 0, CodesOf(row, index));
  AddFields<16, 4, 8>(unit + 96, 0, FactorsOf(row, index));
  AddFields<16, 2, 4>(unit + 104, 4, FactorsOf(row, index));
  row.scales[index] = Half(unit + 108);
}

// Scale 2, min 2, factors 12, fifth bits 32 in Q5_K, low bits 128.
template <bool kHasFifthBits>
void ReadQ4KOrQ5K(const uint8_t* unit, int index, QuantizedRow& row) {
  row.scales[index] = Half(unit);
  row.offsets[index] = NegatedHalf(unit + 2);
  // The first four bytes hold the factors of the first four scales, and the next four those of the
  // mins. Their two spare bits complete the other groups' factors, which begin in the last four.
  uint8_t* const factors = FactorsOf(row, index);
  for (int group = 0; group < 4; ++group) {
    for (int is_min = 0; is_min < 2; ++is_min) {
      const uint8_t early = unit[4 + 4 * is_min + group], late = unit[12 + group] >> 4 * is_min;
      factors[2 * group + is_min] = early & 63;
      factors[2 * (group + 4) + is_min] = (late & 15) | (early >> 6) << 4;
    }
  }
  if constexpr (kHasFifthBits) AddFields<kLargeUnit, 1, 32>(unit + 16, 4, CodesOf(row, index));
  AddFields<kLargeUnit, 4, 32>(unit + (kHasFifthBits ? 48 : 16), 0, CodesOf(row, index));
}

// Low bits 128, high bits 64, signed factors 16, scale 2.
void ReadQ6K(const uint8_t* unit, int index, QuantizedRow& row) {
  AddFields<kLargeUnit, 4, 64>(unit, 0, CodesOf(row, index));
  AddFields<kLargeUnit, 2, 32>(unit + 128, 4, CodesOf(row, index));
  std::transform(unit + 192, unit + 208, FactorsOf(row, index),
                 [](uint8_t factor) { return factor ^ 0x80; });
  row.scales[index] = Half(unit + 208);
}

// Scale 2, the factors' high bits 2 and low bits 4, codes 128.
void ReadIq4Xs(const uint8_t* unit, int index, QuantizedRow& row) {
  row.scales[index] = Half(unit);
  AddFields<8, 2, 1>(unit + 2, 4, FactorsOf(row, index));
  AddFields<8, 4, 1>(unit + 4, 0, FactorsOf(row, index));
  AddFields<kLargeUnit, 4, 16>(unit + 8, 0, CodesOf(row, index));
}

constexpr BlockEncoding WithMins(Codes codes) { return {codes, ScaleType::kF16, Offsets::kMins}; }

constexpr BlockEncoding WithFactors(BlockEncoding encoding) {
  encoding.has_factors = true;
  encoding.superblock_size = kMaxSuperblockSize;
  return encoding;
}

constexpr Type kTypes[] = {
    kF32Type,
    {1, "F16", 2, DType::kF16},
    {30, "BF16", 2, DType::kBF16},
    {8, "Q8_0", 34, {}, kPlainInt8, ReadQ8},
    {2, "Q4_0", 18, {}, kPlainInt4, ReadSmall<false, false>},
    {3, "Q4_1", 20, {}, WithMins(Codes::kInt4), ReadSmall<true, false>},
    {6, "Q5_0", 22, {}, {Codes::kInt5}, ReadSmall<false, true>},
    {7, "Q5_1", 24, {}, WithMins(Codes::kInt5), ReadSmall<true, true>},
    {10, "Q2_K", 84, {}, WithFactors(WithMins(Codes::kInt2)), ReadQ2K},
    {11, "Q3_K", 110, {}, WithFactors({Codes::kInt3}), ReadQ3K},
    {12, "Q4_K", 144, {}, WithFactors(WithMins(Codes::kInt4)), ReadQ4KOrQ5K<false>},
    {13, "Q5_K", 176, {}, WithFactors(WithMins(Codes::kInt5)), ReadQ4KOrQ5K<true>},
    {14, "Q6_K", 210, {}, WithFactors({Codes::kInt6}), ReadQ6K},
    {20, "IQ4_NL", 18, {}, {Codes::kIq4}, ReadSmall<false, false>},
    {23, "IQ4_XS", 136, {}, WithFactors({Codes::kIq4}), ReadIq4Xs},
    {39, "MXFP4", 17, {}, {Codes::kFp4, ScaleType::kPowerOfTwo}, ReadMxfp4},
};

constexpr std::pair<uint32_t, std::string_view> kOtherTypes[] = {
    {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"},
    {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"},   {24, "I8"},     {25, "I16"},
    {26, "I32"},   {27, "I64"},   {28, "F64"},     {29, "IQ1_M"},  {34, "TQ1_0"},
    {35, "TQ2_0"}, {40, "NVFP4"}, {41, "Q1_0"},    {42, "Q2_0"}};

}  // namespace

void Type::ReadRow(const char* bytes, QuantizedRow& row) const {
  std::ranges::fill(row.codes, 0);
  std::ranges::fill(row.factors, 0);
  const auto* unit = reinterpret_cast<const uint8_t*>(bytes);
  for (int index = 0; index < std::ssize(row.scales); ++index, unit += unit_bytes) {
    read_unit(unit, index, row);
  }
}

absl::StatusOr<const Type*> FindType(uint32_t id) {
  const auto* const found = std::ranges::find(kTypes, id, &Type::id);
  if (found != std::end(kTypes)) return found;
  std::string name = Cat("number ", id);
  for (const auto& [other_id, other_name] : kOtherTypes) {
    if (other_id == id) name = other_name;
  }
  const std::string supported =
      absl::StrJoin(kTypes, ", ", [](std::string* out, const Type& type) { *out += type.name; });
  return Unimplemented("its type ", name, " is not supported; use a file that has only ", supported,
                       ", such as a Q4_K_M one");
}

}  // namespace kvrelay::gguf
