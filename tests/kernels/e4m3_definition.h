// E4M3 straight from its definition, in doubles and by search, as the tests' expectation.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

namespace kvrelay {

inline double DefinedE4m3Value(int code) {
  const int exponent = code / 8 % 16, fraction = code % 8;
  const double sign = code < 128 ? 1 : -1;
  if (exponent == 15 && fraction == 7) return std::nan("");
  if (exponent == 0) return sign * std::ldexp(fraction / 8.0, -6);
  return sign * std::ldexp(1 + fraction / 8.0, exponent - 7);
}

// The finite code of the same sign that is nearest to `value`, and of two such the even one.
inline uint8_t NearestE4m3(double value) {
  static const std::array<double, 126> midpoints = [] {
    std::array<double, 126> all{};
    for (int i = 0; i < 126; ++i) all[i] = (DefinedE4m3Value(i) + DefinedE4m3Value(i + 1)) / 2;
    return all;
  }();
  const double magnitude = std::abs(value);
  auto code = std::lower_bound(midpoints.begin(), midpoints.end(), magnitude) - midpoints.begin();
  if (code % 2 == 1 && midpoints[code] == magnitude) ++code;
  return static_cast<uint8_t>(code + (std::signbit(value) ? 128 : 0));
}

// With both signs: every finite value, every tie between two, and the floats next to each tie.
inline std::vector<float> E4m3RoundingCases() {
  std::vector<float> cases;
  for (const float sign : {1.0F, -1.0F}) {
    for (int code = 0; code < 126; ++code) {
      const auto low = static_cast<float>(DefinedE4m3Value(code));
      const auto tie = static_cast<float>(low + DefinedE4m3Value(code + 1)) / 2;
      for (const float value : {low, std::nextafter(tie, 0.0F), tie, std::nextafter(tie, 448.0F)}) {
        cases.push_back(sign * value);
      }
    }
    for (const float value : {448.0F, 0x1p-149F, 0x1p-126F, 1e-9F}) cases.push_back(sign * value);
  }
  return cases;
}

}  // namespace kvrelay
