// The element types of weights and KV caches.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace kvrelay {

enum class DType { kF32, kF16, kBF16 };

constexpr size_t SizeOf(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

// "f32", "f16" or "bf16".
std::string_view NameOf(DType dtype);
std::optional<DType> ParseDType(std::string_view name);

// Converts `count` elements in host memory, at any alignment. Rounds to nearest even. A finite
// value beyond the range of `to` becomes its largest finite value, not an infinity.
void Convert(const void* source, DType from, void* target, DType to, size_t count);

}  // namespace kvrelay
