// How the Jinja engine fails. Inside it a failure unwinds as a TemplateError; Catching() turns
// that into an absl::Status, and no exception leaves Template or ChatTemplate.
#pragma once

#include <string>

#include "common/base/status.h"

namespace kvrelay::jinja {

struct TemplateError {
  std::string message;
  int line = 0;  // 0 if the line is not known.
  absl::StatusCode code = absl::StatusCode::kInvalidArgument;
};

// Throws an error without a line, which the evaluator adds.
template <typename... Pieces>
[[noreturn]] void Fail(const Pieces&... pieces) {
  throw TemplateError{Cat(pieces...)};
}

template <typename... Pieces>
[[noreturn]] void FailAt(int line, const Pieces&... pieces) {
  throw TemplateError{Cat(pieces...), line};
}

// For what may be valid Jinja but lies outside our subset.
template <typename... Pieces>
[[noreturn]] void Unsupported(int line, const Pieces&... what) {
  throw TemplateError{Cat(what..., " is not supported; rewrite the template without it"), line,
                      absl::StatusCode::kUnimplemented};
}

template <typename Function>
auto Catching(const Function& function) -> absl::StatusOr<decltype(function())> {
  try {
    return function();
  } catch (const TemplateError& error) {
    if (error.line == 0) return Error(error.code, error.message);
    return Error(error.code, "line ", error.line, ": ", error.message);
  }
}

}  // namespace kvrelay::jinja
