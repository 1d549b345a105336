// The input is the body of a completion or of a chat completion.
#include "common/engine/validate.h"
#include "decode_service/http/openai/requests.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/files.h"

namespace kvrelay::test {
namespace {

constexpr EngineLimits kLimits{
    .vocab_size = 480, .max_context = 1000, .page_size = 16, .num_pages = 50};

// With a template that reads tools and tool calls.
std::shared_ptr<const PromptEncoder> LoadEncoder() {
  const TempDir folder(DataPath("tokenizers/byte_level"));
  WriteFile(folder / "chat_template.jinja",
            "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
            "{{ m.tool_calls | default([]) | tojson }}{% endfor %}");
  return PromptEncoder::Load(folder.path()).value();
}

}  // namespace

void Fuzz(std::string_view input) {
  static const std::shared_ptr<const PromptEncoder> encoder = LoadEncoder();
  const absl::StatusOr<OrderedJson> body = ParseOrderedJson(input);
  if (!body.ok()) return;
  KVRELAY_CHECK(body->dump() == OrderedJson::parse(input).dump());
  http::Fields fields(*body);
  const auto read =
      body->contains("messages") ? http::openai::ReadChatCompletion : http::openai::ReadCompletion;
  const http::openai::CompletionRequest request = read(fields);
  if (!fields.Finish().ok()) return;
  const absl::StatusOr<CompletionBatch> batch =
      MakeBatch(request.batch, Caller(), *encoder, /*defaults=*/{}, kLimits.vocab_size);
  if (!batch.ok()) return;
  KVRELAY_CHECK(!batch->generations.empty());
  const ModelInfo model{.vocab_size = kLimits.vocab_size, .max_context = kLimits.max_context};
  for (const Generation& generation : batch->generations) {
    const Request& each = generation.request;
    if (!ValidateRequest(each, kLimits, model).ok()) continue;
    KVRELAY_CHECK(batch->num_choices >= 1 && batch->num_choices <= kMaxChoices);
    KVRELAY_CHECK(!each.generate() || RoomForOutput(each, kLimits, model) >= 1);
  }
}

}  // namespace kvrelay::test
