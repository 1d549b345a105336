// Against the output of transformers, as tools/make_template_fixtures.py recorded it.

#include <nlohmann/json.hpp>

#include "common/text/template/chat_template.h"
#include "tests/support/chat_json.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay {
namespace {

using OrderedJson = nlohmann::ordered_json;

OrderedJson ReadFixture(std::string_view name) {
  return OrderedJson::parse(test::Slurp(test::DataPath("templates") / name));
}

absl::StatusOr<std::string> LoadAndRender(const std::filesystem::path& folder,
                                          const OrderedJson& conversation,
                                          const ChatOptions& options) {
  KVRELAY_ASSIGN_OR_RETURN(const auto chat_template, ChatTemplate::Load(folder));
  if (!chat_template) return absl::NotFoundError("no template");
  std::vector<ChatMessage> messages;
  for (const OrderedJson& message : conversation) {
    messages.push_back(test::MessageFromJson(message));
  }
  KVRELAY_ASSIGN_OR_RETURN(const SourcedText prompt, chat_template->Render(messages, options));
  return prompt.text();
}

// A null `expected` stands for an error.
void ExpectOutput(const absl::StatusOr<std::string>& actual, const OrderedJson& expected) {
  if (expected.is_null()) {
    EXPECT_THAT(actual, test::FailsWith("line "));
    return;
  }
  ASSERT_OK(actual);
  EXPECT_EQ(*actual, expected.get<std::string>());
}

TEST(TemplateParityTest, EachFeatureRendersOrFailsAsInTransformers) {
  OrderedJson variables = ReadFixture("inputs.json").at("features");
  const OrderedJson messages = variables.at("messages");
  variables.erase("messages");
  const ChatOptions options{.add_generation_prompt = false, .variables_json = variables.dump()};
  const OrderedJson cases = ReadFixture("expected_features.json");
  ASSERT_FALSE(cases.empty());
  const test::TempDir folder;
  for (const OrderedJson& feature : cases) {
    const std::string source = feature.at("template");
    SCOPED_TRACE(source);
    test::WriteFile(folder / "chat_template.jinja", source);
    ExpectOutput(LoadAndRender(folder.path(), messages, options), feature.at("output"));
  }
}

TEST(TemplateParityTest, EachModelFolderGivesThePromptsOfTransformers) {
  const OrderedJson chats = ReadFixture("inputs.json").at("chats");
  const OrderedJson cases = ReadFixture("expected_chats.json");
  ASSERT_FALSE(cases.empty());
  for (const OrderedJson& expected : cases) {
    const std::string model = expected.at("model");
    const std::string name = expected.at("chat");
    SCOPED_TRACE(Cat(model, ", ", name));
    const OrderedJson& chat = chats.at(name);
    const ChatOptions options{chat.at("add_generation_prompt"), chat.at("variables").dump()};
    ExpectOutput(
        LoadAndRender(test::DataPath("templates/models") / model, chat.at("messages"), options),
        expected.at("output"));
  }
}

}  // namespace
}  // namespace kvrelay
