// The element types of weights and KV caches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace kvrelay {

// kInt8 is for KV alone. Each head of each token then has a float scale, and an element stands for
// its integer times that scale.
enum class DType { kF32, kF16, kBF16, kInt8 };

// The bytes of one element, not counting any scale.
constexpr size_t SizeOf(DType dtype) {
  if (dtype == DType::kInt8) return 1;
  return dtype == DType::kF32 ? 4 : 2;
}

constexpr size_t SizeOfScale(DType dtype) { return dtype == DType::kInt8 ? sizeof(float) : 0; }

// "f32", "f16", "bf16" or "int8".
std::string_view NameOf(DType dtype);
std::optional<DType> ParseDType(std::string_view name);

// Converts `count` elements in host memory, at any alignment. Rounds to nearest even. A finite
// value never becomes an infinity: beyond f16's range it becomes NaN (see f16_range.h).
// Either both types are kInt8 or neither is.
void Convert(const void* source, DType from, void* target, DType to, size_t count);

// The scale of an int8 head: its largest magnitude over 127, or NaN if any value is not finite.
// If a head is processed in pieces, `so_far` is the result for the earlier pieces.
float KvScaleOf(std::span<const float> values, float so_far = 0);

// Rounds values[i] / scale to nearest even. If the scale is zero or NaN, the integers are zero.
void QuantizeKv(std::span<const float> values, float scale, int8_t* integers);
void DequantizeKv(std::span<const int8_t> integers, float scale, float* values);

}  // namespace kvrelay
