#include "kernels/calibrated_int4.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <tuple>

#include "kernels/quantize_panel.h"

namespace kvrelay {
namespace {

constexpr int kMaxGroupBlocks = 32;

// Each input's own moment is raised by this share of itself. A few thousand rows show correlations
// that other text does not have, and this keeps the plan from relying on them.
constexpr float kDamping = 0.05F;
// It is also raised by this share of the median, for inputs that the sample happens to leave idle.
constexpr float kIdleShare = 0.2F;

// The scales that are tried map a block's extreme weight to these levels, negated.
constexpr float kFirstLevel = 6.5F;
constexpr float kLevelStep = 0.25F;
constexpr int kNumLevels = 14;

float NearestInt4(float value) { return RoundWithin(value, -kInt4Offset, kInt4Offset - 1); }

// row[i] += factor * other[i]
void AddMultiple(float* __restrict row, float factor, const float* __restrict other, int count) {
  for (int i = 0; i < count; ++i) row[i] += factor * other[i];
}

// The damped second moment of each of `size` inputs, of which the last ones may be padding. Empty
// if the moments are of no use.
std::vector<float> DampedEnergies(std::span<const float> moments, int num_inputs, int size) {
  std::vector<float> energies(num_inputs);
  for (int i = 0; i < num_inputs; ++i) energies[i] = moments[i * num_inputs + i];
  // The sums that follow need some headroom. A finite diagonal bounds all other moments.
  if (!std::ranges::all_of(energies, [](float energy) { return energy < 1e30F; })) return {};
  std::vector<float> sorted = energies;
  std::ranges::sort(sorted);
  if (sorted.back() < 1e-20F) return {};
  const float floor = std::max(kIdleShare * sorted[num_inputs / 2], 1e-12F * sorted.back());
  energies.resize(size);
  for (float& energy : energies) energy += kDamping * energy + floor;
  return energies;
}

// Strong inputs come first, while the most weights are left to make up for their errors. A block's
// inputs stay together, so that its scale can be chosen for its weights as they are by then.
std::vector<int> OrderOfRounding(std::span<const float> energies) {
  std::vector<float> peaks(energies.size() / kBlockInputs);
  for (size_t b = 0; b < peaks.size(); ++b) {
    peaks[b] = std::ranges::max(energies.subspan(b * kBlockInputs, kBlockInputs));
  }
  std::vector<int> order(energies.size());
  std::iota(order.begin(), order.end(), 0);
  const auto key = [&](int i) {
    return std::tuple(-peaks[i / kBlockInputs], i / kBlockInputs, -energies[i], i);
  };
  std::ranges::sort(order, {}, key);
  return order;
}

// Factors the symmetric matrix whose lower triangle is in `a` as Lᵀ D L, where L is lower
// triangular with a unit diagonal. Leaves L below the diagonal of `a`, and returns D.
std::vector<float> Factor(std::vector<float>& a, int size) {
  std::vector<float> pivots(size);
  for (int i = size - 1; i >= 0; --i) {
    float* const row = &a[i * size];
    for (int k = i + 1; k < size; ++k) {
      AddMultiple(row, -pivots[k] * a[k * size + i], &a[k * size], i + 1);
    }
    // Damping keeps every pivot far above this bound, unless rounding has spoilt the moments.
    pivots[i] = std::max(row[i], 1e-3F);
    for (int j = 0; j < i; ++j) row[j] /= pivots[i];
  }
  return pivots;
}

// Replaces the L that Factor() left in `a` by its inverse.
void InvertFactor(std::vector<float>& a, int size) {
  std::vector<float> row(size);
  for (int i = 0; i < size; ++i) {
    std::ranges::fill(row, 0);
    row[i] = 1;
    for (int k = 0; k < i; ++k) AddMultiple(row.data(), -a[i * size + k], &a[k * size], k + 1);
    std::ranges::copy(row, &a[i * size]);
  }
}

Lanes RoundedToF16(Lanes values) {
  uint16_t halves[kBlockOutputs];
  Convert(values.data(), DType::kF32, halves, DType::kF16, kBlockOutputs);
  Convert(halves, DType::kF16, values.data(), DType::kF32, kBlockOutputs);
  return values;
}

// `weights` plus the shares of `errors` that the plan gives to the step `step`. errors[0] is that
// of the step `first`.
Lanes Compensated(const RoundingPlan& plan, int step, const Lanes& weights, int first,
                  std::span<const Lanes> errors) {
  const float* const shares = &plan.feedback[step * plan.order.size() + first];
  // With a vector type, the compiler keeps the sums in registers.
  using Quad = float __attribute__((vector_size(16)));
  using Quads = std::array<Quad, kBlockOutputs / 4>;
  auto sums = std::bit_cast<Quads>(weights);
  for (size_t i = 0; i < errors.size(); ++i) {
    for (size_t q = 0; q < sums.size(); ++q) {
      Quad error;
      std::memcpy(&error, &errors[i][4 * q], sizeof error);
      sums[q] += shares[i] * error;
    }
  }
  return std::bit_cast<Lanes>(sums);
}

// The scales that give the least cost if each weight is rounded to the nearest level. For each
// trial it fits a scale to the resulting integers by least squares.
Lanes SearchScales(BlockView block, const float* costs) {
  const Lanes extremes = ExtremesOf(block);
  Lanes scales, best_fits{};
  for (int o = 0; o < kBlockOutputs; ++o) scales[o] = extremes[o] / -kInt4Offset;
  for (int trial = 0; trial < kNumLevels; ++trial) {
    const float level = kFirstLevel + kLevelStep * static_cast<float>(trial);
    Lanes factors, cross{}, squares{};
    for (int o = 0; o < kBlockOutputs; ++o) factors[o] = -level * InverseOf(extremes[o]);
    for (int i = 0; i < kBlockInputs; ++i) {
      for (int o = 0; o < kBlockOutputs; ++o) {
        const float integer = NearestInt4(block[i][o] * factors[o]);
        cross[o] += costs[i] * integer * block[i][o];
        squares[o] += costs[i] * integer * integer;
      }
    }
    for (int o = 0; o < kBlockOutputs; ++o) {
      const float scale = cross[o] * InverseOf(squares[o]);
      if (factors[o] == 0 || !(scale * cross[o] > best_fits[o])) continue;
      best_fits[o] = scale * cross[o];
      scales[o] = scale;
    }
  }
  return RoundedToF16(scales);
}

// `inputs` are the group's weights, and `out` is its first block.
void QuantizeGroup(const RoundingPlan& plan, const Lanes* inputs, std::byte* out) {
  std::vector<Lanes> errors;  // Of the steps so far.
  errors.reserve(plan.order.size());
  for (int first = 0; first < std::ssize(plan.order); first += kBlockInputs) {
    const int* const order = &plan.order[first];
    std::array<Lanes, kBlockInputs> block, stored;  // In the order of rounding, and of the inputs.
    for (int i = 0; i < kBlockInputs; ++i) {
      block[i] = Compensated(plan, first + i, inputs[order[i]], 0, errors);
    }
    const Lanes scales = SearchScales(block, &plan.costs[first]);
    for (int i = 0; i < kBlockInputs; ++i) {
      const Lanes wanted =
          Compensated(plan, first + i, block[i], first, std::span(errors).subspan(first));
      Lanes& rounded = stored[order[i] % kBlockInputs];
      Lanes& error = errors.emplace_back();
      for (int o = 0; o < kBlockOutputs; ++o) {
        rounded[o] = NearestInt4(wanted[o] * InverseOf(scales[o])) * scales[o];
        error[o] = wanted[o] - rounded[o];
      }
    }
    WriteBlock(stored, scales, WeightFormat::kInt4,
               out + order[0] / kBlockInputs * BlockBytes(WeightFormat::kInt4));
  }
}

}  // namespace

std::vector<InputGroup> GroupInputs(int num_inputs) {
  const int num_blocks = (num_inputs + kBlockInputs - 1) / kBlockInputs;
  const int num_groups = (num_blocks + kMaxGroupBlocks - 1) / kMaxGroupBlocks;
  std::vector<InputGroup> groups;
  for (int64_t g = 0; g < num_groups; ++g) {
    const auto first = static_cast<int>(g * num_blocks / num_groups) * kBlockInputs;
    const auto end = static_cast<int>((g + 1) * num_blocks / num_groups) * kBlockInputs;
    groups.push_back({first, std::min(end, num_inputs) - first});
  }
  return groups;
}

RoundingPlan PlanRounding(std::span<const float> moments, int num_inputs) {
  const int size = (num_inputs + kBlockInputs - 1) / kBlockInputs * kBlockInputs;
  std::vector<float> energies = DampedEnergies(moments, num_inputs, size);
  const int num_correlated = energies.empty() ? 0 : num_inputs;
  energies.resize(size, 1);
  RoundingPlan plan{.order = OrderOfRounding(energies)};

  // Inputs differ in size by orders of magnitude, so it is their correlations that are factored.
  std::vector<float> norms(size), correlations(size * size);
  for (int step = 0; step < size; ++step) {
    norms[step] = std::sqrt(energies[plan.order[step]]);
    correlations[step * size + step] = 1;
    for (int earlier = 0; earlier < step; ++earlier) {
      const auto [low, high] = std::minmax(plan.order[step], plan.order[earlier]);
      if (high >= num_correlated) continue;
      correlations[step * size + earlier] =
          moments[high * num_inputs + low] / (norms[step] * norms[earlier]);
    }
  }
  plan.costs = Factor(correlations, size);
  InvertFactor(correlations, size);
  plan.feedback = std::move(correlations);
  const float largest = std::ranges::max(energies);
  for (int step = 0; step < size; ++step) {
    plan.costs[step] *= energies[plan.order[step]] / largest;
    for (int earlier = 0; earlier < step; ++earlier) {
      plan.feedback[step * size + earlier] *= -norms[earlier] / norms[step];
    }
  }
  return plan;
}

void QuantizeCalibratedPanel(std::span<const HostMatrix> parts, std::span<const RoundingPlan> plans,
                             int index, std::byte* matrix) {
  const Panel panel(parts, index);
  std::byte* const out = matrix + index * QuantizedShape(parts, WeightFormat::kInt4).panel_bytes();
  size_t first = 0;
  for (const RoundingPlan& plan : plans) {
    QuantizeGroup(plan, &panel.inputs[first],
                  out + first / kBlockInputs * BlockBytes(WeightFormat::kInt4));
    first += plan.order.size();
  }
}

}  // namespace kvrelay
