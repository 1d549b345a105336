#pragma once

#include "common/text/template/runtime.h"
#include "common/text/template/syntax.h"

namespace kvrelay::jinja {

// Runs a program and returns what it prints. Throws TemplateError, with the line.
SourcedText Execute(Runtime& runtime, const Program& program, const Dict& variables);

}  // namespace kvrelay::jinja
