#pragma once

#include <span>

#include "bench/load/record.h"

namespace kvrelay::load {

// One page that needs nothing else, and runs no script.
std::string AsHtml(std::span<const Series> report);

// A chart of attainment against rate for each set of limits, side by side.
std::string AsSvg(std::span<const Series> report);

}  // namespace kvrelay::load
