#pragma once

#include "common/text/template/syntax.h"

namespace kvrelay::jinja {

// Makes a program of parsed statements, by working out what can be known before it runs.
Program Analyze(Block body);

}  // namespace kvrelay::jinja
