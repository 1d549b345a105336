#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>

#include "common/text/template/runtime.h"

namespace kvrelay::jinja {

struct Program;

// A Jinja template, in the environment that transformers renders chat templates in.
// Immutable and thread-safe. An error starts with the line.
class Template {
 public:
  // Fails only for bad syntax: as in Jinja, a call can fail only when it runs.
  static absl::StatusOr<Template> Parse(std::string_view source);

  // UNIMPLEMENTED names a feature outside our subset. Every other failure, raise_exception and the
  // limits of `runtime` included, is INVALID_ARGUMENT.
  absl::StatusOr<SourcedText> Render(Runtime& runtime, const Dict& variables) const;

  // The plain text and the string constants.
  std::span<const std::string> literals() const;

 private:
  explicit Template(std::shared_ptr<const Program> program) : program_(std::move(program)) {}

  std::shared_ptr<const Program> program_;
};

}  // namespace kvrelay::jinja
