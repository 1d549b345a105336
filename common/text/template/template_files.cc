#include "common/text/template/template_files.h"

#include <algorithm>
#include <functional>

#include "common/base/file.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/text/token_roles.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

using Templates = std::map<std::string, TemplateFiles::Source>;
using Tokens = std::map<std::string, std::string>;

absl::StatusOr<Templates> ReadJinjaFiles(const ModelFiles& files) {
  const std::pair<const char*, const char*> names[] = {
      {"default", "chat_template.jinja"}, {"tool_use", "additional_chat_templates/tool_use.jinja"}};
  Templates templates;
  for (const auto& [name, file] : names) {
    if (!files.Has(file)) continue;
    KVRELAY_ASSIGN_OR_RETURN(std::string text, ReadFile(files.PathOf(file)));
    templates[name] = {files.PathOf(file), std::move(text)};
  }
  return templates;
}

absl::StatusOr<Templates> TemplatesInConfig(const Json& config, const fs::path& path) {
  const std::string origin = Cat(path.string(), ": chat_template");
  const Json* member = FindMember(config, "chat_template");
  if (!member) return Templates();
  if (member->is_string()) return Templates{{"default", {origin, member->get<std::string>()}}};
  const absl::Status malformed = InvalidArgument(
      origin, " must be a string, or a list of objects with the strings 'name' and 'template'");
  if (!member->is_array()) return malformed;
  Templates templates;
  for (const Json& entry : *member) {
    const Json* name = FindMember(entry, "name");
    const Json* text = FindMember(entry, "template");
    if (!name || !name->is_string() || !text || !text->is_string()) return malformed;
    templates[name->get<std::string>()] = {Cat(origin, " ", name->dump()),
                                           text->get<std::string>()};
  }
  return templates;
}

// A token is written as a string, or as an object with its `content`.
const Json* TokenText(const Json& token) {
  const Json* text = token.is_object() ? FindMember(token, "content") : &token;
  return text && text->is_string() ? text : nullptr;
}

// What transformers' tokenizer classes take for the special tokens that no file names.
Tokens DefaultTokens(const Json& config) {
  const Json* member = FindMember(config, "tokenizer_class");
  std::string name = member && member->is_string() ? member->get<std::string>() : "";
  if (name.ends_with("Fast")) name.erase(name.rfind("Fast"));
  if (name == "LlamaTokenizer")
    return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
  if (name == "GemmaTokenizer") {
    return {{"bos_token", "<bos>"},
            {"eos_token", "<eos>"},
            {"unk_token", "<unk>"},
            {"pad_token", "<pad>"},
            {"mask_token", "<mask>"}};
  }
  const std::string end = "<|endoftext|>";
  if (name == "Qwen2Tokenizer") return {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
  Tokens gpt2 = {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
  if (name == "GPT2Tokenizer" || name == "CodeGenTokenizer") return gpt2;
  if (name != "GPTNeoXTokenizer") return {};
  gpt2["pad_token"] = "<|padding|>";
  return gpt2;
}

absl::Status AddTokens(const Json& config, const fs::path& path, Tokens& tokens) {
  for (const auto& [name, value] : config.get_ref<const Json::object_t&>()) {
    if (!name.ends_with("_token")) continue;
    if (const Json* text = TokenText(value)) {
      tokens[name] = text->get<std::string>();
    } else if (value.is_null()) {
      tokens.erase(name);
    } else if (IsTokenRole(name)) {
      return InvalidArgument(path.string(), ": ", name,
                             " must be a string, or an object with the string 'content'");
    }
  }
  if (const Json* extra = FindMember(config, "extra_special_tokens"); extra && extra->is_object()) {
    for (const auto& [name, value] : extra->get_ref<const Json::object_t&>()) {
      if (const Json* text = TokenText(value)) tokens[name] = text->get<std::string>();
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TemplateFiles> ReadTemplateFiles(const ModelFiles& files) {
  if (std::error_code error; files.is_folder() && !fs::is_directory(files.location(), error)) {
    return Error(absl::StatusCode::kNotFound, files.location().string(), " is not a folder");
  }
  const fs::path config_path = files.PathOf("tokenizer_config.json");
  KVRELAY_ASSIGN_OR_RETURN(const Json config, files.ReadOptionalObject("tokenizer_config.json"));
  TemplateFiles found;
  KVRELAY_ASSIGN_OR_RETURN(found.templates, ReadJinjaFiles(files));
  if (found.templates.empty()) {
    KVRELAY_ASSIGN_OR_RETURN(found.templates, TemplatesInConfig(config, config_path));
  }
  if (found.templates.empty()) {
    // Some multimodal checkpoints have only the template of their processor.
    const fs::path processor_path = files.PathOf("chat_template.json");
    KVRELAY_ASSIGN_OR_RETURN(const Json processor, files.ReadOptionalObject("chat_template.json"));
    KVRELAY_ASSIGN_OR_RETURN(found.templates, TemplatesInConfig(processor, processor_path));
  }
  if (found.templates.empty()) return found;

  if (const Json* list = FindMember(config, "chat_control_tokens")) {
    if (!list->is_array() ||
        !std::all_of(list->begin(), list->end(), std::mem_fn(&Json::is_string))) {
      return InvalidArgument(config_path.string(),
                             ": chat_control_tokens must be a list of strings");
    }
    found.control_tokens = list->get<std::vector<std::string>>();
  }
  found.special_tokens = DefaultTokens(config);
  KVRELAY_RETURN_IF_ERROR(AddTokens(config, config_path, found.special_tokens));
  // In the older layout, this file takes precedence.
  if (!config.contains("added_tokens_decoder")) {
    const fs::path map_path = files.PathOf("special_tokens_map.json");
    KVRELAY_ASSIGN_OR_RETURN(const Json map, files.ReadOptionalObject("special_tokens_map.json"));
    KVRELAY_RETURN_IF_ERROR(AddTokens(map, map_path, found.special_tokens));
  }
  return found;
}

}  // namespace kvrelay
