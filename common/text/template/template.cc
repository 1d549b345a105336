#include "common/text/template/template.h"

#include "common/text/template/analyzer.h"
#include "common/text/template/error.h"
#include "common/text/template/evaluator.h"
#include "common/text/template/parser.h"

namespace kvrelay::jinja {

absl::StatusOr<Template> Template::Parse(std::string_view source) {
  constexpr size_t kMaxSourceBytes = 1 << 20;
  if (source.size() > kMaxSourceBytes) {
    return InvalidArgument("the template has ", source.size(), " bytes; the most is ",
                           kMaxSourceBytes);
  }
  return Catching(
      [&] { return Template(std::make_shared<const Program>(Analyze(ParseStatements(source)))); });
}

absl::StatusOr<SourcedText> Template::Render(Runtime& runtime, const Dict& variables) const {
  return Catching([&] { return Execute(runtime, *program_, variables); });
}

std::span<const std::string> Template::literals() const { return program_->literals; }

}  // namespace kvrelay::jinja
