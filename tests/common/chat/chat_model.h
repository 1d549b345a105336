// A model's text files for one format, as tools/make_chat_fixtures.py has recorded it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/base/json.h"
#include "common/chat/chat_format.h"
#include "common/text/detokenizer.h"
#include "tests/support/files.h"

namespace kvrelay::test {

inline const OrderedJson& ChatFixtures() {
  static const auto& fixtures =
      *new OrderedJson(OrderedJson::parse(Slurp(DataPath("chat/expected.json"))));
  return fixtures;
}

inline void AddToMessage(const ReplyDelta& delta, ChatMessage& answer) {
  answer.content += delta.content;
  if (!delta.reasoning.empty()) answer.reasoning = answer.reasoning.value_or("") + delta.reasoning;
  for (const ToolCallDelta& piece : delta.calls) {
    if (!piece.id.empty()) answer.tool_calls.push_back({piece.id, piece.name});
    answer.tool_calls.at(piece.index).arguments += piece.arguments;
  }
}

struct ChatModel {
  // `spec` has a template, and may have added and special tokens, and a response_template.
  explicit ChatModel(const OrderedJson& spec) {
    const TempDir folder(DataPath("tokenizers/byte_level"));
    OrderedJson file = OrderedJson::parse(Slurp(folder / "tokenizer.json"));
    size_t id = file["model"]["vocab"].size();
    for (const std::string kind : {"added", "special"}) {
      for (const OrderedJson& text : spec.value(kind, OrderedJson::array())) {
        OrderedJson token = file["added_tokens"][0];
        token.update({{"id", id++}, {"content", text}, {"special", kind == "special"}});
        file["added_tokens"].push_back(token);
      }
    }
    WriteFile(folder / "tokenizer.json", file.dump());
    const OrderedJson config = {
        {"chat_template", spec.at("template")},
        {"response_template", spec.value("response_template", OrderedJson())}};
    WriteFile(folder / "tokenizer_config.json", config.dump());
    tokenizer = Tokenizer::Load(folder.path()).value();
    chat_template = ChatTemplate::Load(folder.path()).value();
    format = ChatFormat::Detect(folder.path(), *tokenizer, *chat_template).value();
    for (const OrderedJson& tool : ChatFixtures().at("hermes").at("tools")) {
      options.tools.push_back(
          {.name = tool.at("name"),
           .parameters_json = tool.contains("parameters") ? tool.at("parameters").dump() : ""});
    }
  }

  std::vector<Token> Encode(std::string_view text) const {
    return tokenizer->Encode(text, /*add_special_tokens=*/false).value();
  }

  // Parses the tokens, with each run of ordinary ones pushed in pieces of `piece_size` tokens.
  ChatMessage Parse(const ReplySyntax& syntax, std::span<const Token> tokens,
                    size_t piece_size = 1) const {
    const std::unique_ptr<ReplyParser> parser = syntax.NewParser(7);
    Detokenizer detokenizer(*tokenizer, /*skip_special_tokens=*/true, /*continues_text=*/true);
    const auto is_ordinary = [&](size_t i) {
      return i < tokens.size() && tokenizer->AddedSpellingOf(tokens[i]).empty();
    };
    ChatMessage answer{"assistant"};
    std::string text;
    for (size_t i = 0; i < tokens.size(); ++i) {
      text += detokenizer.Push(tokens[i]);
      if (is_ordinary(i) && is_ordinary(i + 1) && (i + 1) % piece_size != 0) continue;
      ReplyDelta delta;
      parser->Push(tokens[i], std::exchange(text, {}), delta);
      AddToMessage(delta, answer);
    }
    ReplyDelta delta;
    parser->Finish(delta);
    AddToMessage(delta, answer);
    return answer;
  }

  ChatMessage Parse(std::string_view text, std::string_view prompt = "") const {
    return Parse(*format->PlanReply(options, Encode(prompt), std::nullopt).value().syntax,
                 Encode(text));
  }

  // Like Encode(), but with no ordinary token longer than one character.
  std::vector<Token> EncodeFinely(std::string_view text) const {
    std::vector<Token> tokens;
    for (const Token token : Encode(text)) {
      const std::string bytes = tokenizer->BytesOf(token);
      if (!tokenizer->AddedSpellingOf(token).empty() ||
          std::ranges::any_of(bytes, [](char byte) { return (byte & 0x80) != 0; })) {
        tokens.push_back(token);
        continue;
      }
      for (const char byte : bytes) tokens.push_back(Encode({&byte, 1}).at(0));
    }
    return tokens;
  }

  std::unique_ptr<Tokenizer> tokenizer;
  std::unique_ptr<ChatTemplate> chat_template;
  std::unique_ptr<ChatFormat> format;
  ChatOptions options;  // Has the tools `note` and `now`.
};

}  // namespace kvrelay::test
