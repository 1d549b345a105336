#pragma once

#include "common/text/template/syntax.h"

namespace kvrelay::jinja {

// Makes a program of parsed statements. Throws TemplateError if any branch, taken or not, names a
// filter, test, function or method that we lack, or passes one arguments that it does not take.
Program Check(Block body);

}  // namespace kvrelay::jinja
