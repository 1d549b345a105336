#pragma once

#include <span>

#include "bench/load/record.h"

namespace kvrelay::load {

// Returns one self-contained page, without scripts.
std::string AsHtml(std::span<const Series> report);

// A chart of attainment against rate for each set of limits, side by side.
std::string AsSvg(std::span<const Series> report);

}  // namespace kvrelay::load
