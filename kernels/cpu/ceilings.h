// What this machine can do at best, to judge the kernels by.
// Each call keeps the threads busy for about half a second. It returns 0 on a processor
// that runs none of the targets.
#pragma once

#include <string_view>

#include "kernels/cpu/cpu_backend.h"

namespace kvrelay {

struct ArithmeticPeak {
  double flops = 0;              // per second; a multiply-add counts as two
  std::string_view instruction;  // "f32 FMA", "bf16 dot" or "int8 dot"
};

// The peak of the instruction with which the target multiplies inputs of this type.
ArithmeticPeak MeasureArithmeticPeak(const CpuOptions& options, DType inputs);

// In bytes/s, from main memory. Reads four times the last-level cache, from 256 MiB to 1 GiB.
double MeasureReadBandwidth(int num_threads);

}  // namespace kvrelay
