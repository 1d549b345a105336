// The input's parts are a template and a JSON object of variables. Without the second, the
// variables are those of the parity test.
#include "common/base/utf8.h"
#include "common/text/template/json_reader.h"
#include "common/text/template/template.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/files.h"

namespace kvrelay::test {
namespace {

// These limits are reached within milliseconds.
constexpr jinja::Limits kLimits{.max_steps = 20'000,
                                .max_memory_bytes = 4 << 20,
                                .max_text_bytes = 1 << 16,
                                .max_items = 1 << 12};

const jinja::Value& UsualVariables() {
  static jinja::Runtime runtime;
  static const jinja::Value inputs =
      jinja::ReadJson(runtime, Slurp(DataPath("templates/inputs.json"))).value();
  return *jinja::ExpectDict(inputs).Find("features");
}

}  // namespace

void Fuzz(std::string_view input) {
  const absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(TakePart(input));
  if (!parsed.ok()) return;
  jinja::Runtime runtime(kLimits);
  const absl::StatusOr<jinja::Value> variables =
      input.empty() ? UsualVariables() : jinja::ReadJson(runtime, input);
  if (!variables.ok() || !variables->Is<const jinja::Dict*>()) return;
  const absl::StatusOr<SourcedText> text = parsed->Render(runtime, jinja::ExpectDict(*variables));
  KVRELAY_CHECK(!text.ok() || !FindInvalidUtf8(text->text()));
}

}  // namespace kvrelay::test
