#pragma once

#include <cstdio>
#include <string_view>

namespace kvrelay {

// Replaces the current line of `terminal` with `name`, a bar that is filled to `share` (from 0 to
// 1), and `figures`. The caller ends the line when the work is over.
void DrawProgressBar(std::FILE* terminal, std::string_view name, double share,
                     std::string_view figures);

}  // namespace kvrelay
