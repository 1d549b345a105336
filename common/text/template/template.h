#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "common/text/template/runtime.h"

namespace kvrelay::jinja {

struct Program;

// A Jinja template, in the environment that transformers renders chat templates in.
// Immutable and thread-safe. An error starts with the line.
class Template {
 public:
  // UNIMPLEMENTED names a feature outside our subset; bad syntax is INVALID_ARGUMENT.
  static absl::StatusOr<Template> Parse(std::string_view source);

  // Every failure, raise_exception and the limits of `runtime` included, is INVALID_ARGUMENT.
  absl::StatusOr<std::string> Render(Runtime& runtime, const Dict& variables) const;

 private:
  explicit Template(std::shared_ptr<const Program> program) : program_(std::move(program)) {}

  std::shared_ptr<const Program> program_;
};

}  // namespace kvrelay::jinja
