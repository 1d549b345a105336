// The element types of weights and KV caches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace kvrelay {

// kInt8 and kFp8 are for KV alone, and have scales: each head of each token has a float scale, and
// an element is a one-byte code that stands for its own value times that scale. The codes of kInt8
// are signed integers, and those of kFp8 are the floats of e4m3.h.
enum class DType { kF32, kF16, kBF16, kInt8, kFp8 };

inline constexpr DType kAllDTypes[] = {DType::kF32, DType::kF16, DType::kBF16, DType::kInt8,
                                       DType::kFp8};

constexpr bool HasScales(DType dtype) { return dtype == DType::kInt8 || dtype == DType::kFp8; }

// The bytes of one element, not counting any scale.
constexpr size_t SizeOf(DType dtype) {
  if (HasScales(dtype)) return 1;
  return dtype == DType::kF32 ? 4 : 2;
}

constexpr size_t SizeOfScale(DType dtype) { return HasScales(dtype) ? sizeof(float) : 0; }

// For a type with scales: the value of its largest code, and the largest scale whose product with
// that value is finite.
constexpr float LargestCode(DType dtype) { return dtype == DType::kInt8 ? 127 : 448; }
constexpr float LargestScale(DType dtype) {
  return dtype == DType::kInt8 ? 0x1.020406p121F : 0x1.249248p119F;
}

// "f32", "f16", "bf16", "int8" or "fp8".
std::string_view NameOf(DType dtype);
std::optional<DType> ParseDType(std::string_view name);

// Converts `count` elements in host memory, at any alignment. Rounds to nearest even. A finite
// value never becomes an infinity: beyond f16's range it becomes NaN (see f16_range.h).
// If either type has scales, the two must be equal.
void Convert(const void* source, DType from, void* target, DType to, size_t count);

// The scale of a head: its largest magnitude over LargestCode(), or NaN if any value is not finite.
// If a head is processed in pieces, `so_far` is the result for the earlier pieces.
float KvScaleOf(std::span<const float> values, DType dtype, float so_far = 0);

// Rounds values[i] / scale to the nearest code, and a tie to the even one. If the scale is zero or
// NaN, the codes are zero.
void QuantizeKv(std::span<const float> values, float scale, DType dtype, std::byte* codes);
void DequantizeKv(std::span<const std::byte> codes, float scale, DType dtype, float* values);

}  // namespace kvrelay
