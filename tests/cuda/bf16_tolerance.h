#pragma once

namespace kvrelay::test {

// How far the logits of a test checkpoint, which reach about 3, may be from those in f32 if its
// activations are bf16. Rounding only the inputs of its products, as the CPU can, already moves
// them by up to 0.1. Rounding the results as well doubles the number of independent errors, which
// makes their sum about 1.4 times as large.
//
// It does not hold if rounding swaps two experts whose scores nearly tie.
inline constexpr float kBf16LogitTolerance = 0.15F;

}  // namespace kvrelay::test
