#pragma once

#include "common/text/template/syntax.h"

namespace kvrelay::jinja {

// Turns parsed statements into a Program, by collecting its literals and hidden names.
Program Analyze(Block body);

}  // namespace kvrelay::jinja
