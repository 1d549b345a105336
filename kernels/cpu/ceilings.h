// What this machine can do at best, with its best instruction set, to judge the kernels by.
// Each call keeps `num_threads` threads busy for about half a second. It returns 0 on a processor
// that runs none of the targets.
#pragma once

namespace kvrelay {

// In FLOP/s; a multiply-add counts as two.
double MeasureFmaPeak(int num_threads);

// In bytes/s, from main memory. Reads four times the last-level cache, from 256 MiB to 1 GiB.
double MeasureReadBandwidth(int num_threads);

}  // namespace kvrelay
