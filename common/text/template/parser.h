#pragma once

#include <string_view>

#include "common/text/template/syntax.h"

namespace kvrelay::jinja {

// The statements of a template. Throws TemplateError for bad syntax or an unknown tag.
Block ParseStatements(std::string_view source);

}  // namespace kvrelay::jinja
