#include "common/text/pipeline/vocab_and_merges.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <map>

#include "common/base/file.h"
#include "common/text/pipeline/json_fields.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kClasses[] = {"GPT2Tokenizer", "GPT2TokenizerFast", "CodeGenTokenizer",
                                         "CodeGenTokenizerFast"};
// The model types that use one of those classes unless they name another.
constexpr std::string_view kTypesThatImplyIt[] = {"gpt2", "phi"};
// The model types that split text differently even if their configuration names one of the classes.
constexpr std::string_view kTypesThatDiffer[] = {"qwen2",     "qwen2_5_vl", "qwen3",
                                                 "qwen3_moe", "qwen3_vl",   "stablelm"};

absl::Status CheckClass(const ModelFiles& files, const Json& config) {
  KVRELAY_ASSIGN_OR_RETURN(const Json model, files.ReadOptionalObject("config.json"));
  KVRELAY_ASSIGN_OR_RETURN(const std::string type, StringField(model, "model_type", ""));
  KVRELAY_ASSIGN_OR_RETURN(const std::string fallback, StringField(model, "tokenizer_class", ""));
  KVRELAY_ASSIGN_OR_RETURN(const std::string name,
                           StringField(config, "tokenizer_class", fallback.c_str()));
  std::string obstacle;
  if (!name.empty() && std::ranges::count(kClasses, name) == 0) {
    obstacle = Cat("the tokenizer_class is ", name);
  } else if (std::ranges::count(kTypesThatDiffer, type) > 0) {
    obstacle = Cat("models of type ", type, " split text in another way");
  } else if (name.empty() && std::ranges::count(kTypesThatImplyIt, type) == 0) {
    obstacle = "tokenizer_config.json names no tokenizer_class";
  }
  if (obstacle.empty()) return absl::OkStatus();
  return Unimplemented("vocab.json and merges.txt are read only as GPT2Tokenizer reads them, but ",
                       obstacle, "; save the tokenizer again with transformers, which writes ",
                       "tokenizer.json");
}

absl::StatusOr<Json> ReadMerges(const fs::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  const std::vector<std::string> lines =
      absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipEmpty());
  return Json(lines);
}

// Whether a key such as eos_token or extra_special_tokens names the token.
bool IsCalledSpecial(const std::string& content, const Json& settings) {
  const auto is_it = [&](const Json& entry) {
    const Json* text = entry.is_object() ? FindMember(entry, "content") : &entry;
    return text != nullptr && text->is_string() && text->get_ref<const std::string&>() == content;
  };
  return std::ranges::any_of(settings.get_ref<const Json::object_t&>(), [&](const auto& member) {
    const auto& [key, value] = member;
    if (key.ends_with("_token")) return is_it(value);
    return key.ends_with("_special_tokens") && std::any_of(value.begin(), value.end(), is_it);
  });
}

// added_tokens.json gives each token's id.
absl::StatusOr<Json> ReadAddedTokens(const ModelFiles& files, const Json& special_tokens_map,
                                     const Json& config) {
  constexpr std::string_view kName = "added_tokens.json";
  KVRELAY_ASSIGN_OR_RETURN(const Json ids, files.ReadOptionalObject(kName));
  std::multimap<unsigned, std::string> by_id;
  for (const auto& [content, value] : ids.get_ref<const Json::object_t&>()) {
    const std::optional<int> id = AsIndex(value);
    if (!id)
      return InvalidArgument(files.PathOf(kName), ": the id of \"", content, "\" is no integer");
    by_id.emplace(*id, content);
  }
  Json tokens = Json::array();
  for (const auto& [id, content] : by_id) {
    const bool special =
        IsCalledSpecial(content, config) || IsCalledSpecial(content, special_tokens_map);
    tokens.push_back({{"id", id}, {"content", content}, {"special", special}});
  }
  return tokens;
}

}  // namespace

absl::StatusOr<Json> ReadVocabAndMerges(const ModelFiles& files, const Json& special_tokens_map,
                                        Json& config) {
  KVRELAY_RETURN_IF_ERROR(Annotate(CheckClass(files, config), files.location().string()));
  Json file = {{"decoder", {{"type", "ByteLevel"}}}, {"pre_tokenizer", {{"type", "ByteLevel"}}}};
  KVRELAY_ASSIGN_OR_RETURN(file["model"]["vocab"], files.ReadObject("vocab.json"));
  KVRELAY_ASSIGN_OR_RETURN(file["model"]["merges"], ReadMerges(files.PathOf("merges.txt")));
  const Json* add_prefix = FindMember(config, "add_prefix_space");
  file["pre_tokenizer"]["add_prefix_space"] = add_prefix != nullptr ? *add_prefix : Json(false);
  if (FindMember(config, "added_tokens_decoder") == nullptr) {
    KVRELAY_ASSIGN_OR_RETURN(file["added_tokens"],
                             ReadAddedTokens(files, special_tokens_map, config));
  }
  for (const char* role : {"bos_token", "eos_token", "unk_token"}) {
    config.emplace(role, "<|endoftext|>");
  }
  return file;
}

}  // namespace kvrelay
