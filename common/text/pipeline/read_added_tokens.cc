#include "common/text/pipeline/read_added_tokens.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <map>
#include <utility>

#include "common/text/pipeline/json_fields.h"
#include "common/text/token_roles.h"

namespace kvrelay {
namespace {

// An entry is the token's text, or an object that has it and the flags.
absl::StatusOr<AddedToken> ParseToken(const Json& entry, bool always_special) {
  AddedToken token;
  if (entry.is_string()) {
    token.content = entry.get<std::string>();
  } else {
    KVRELAY_ASSIGN_OR_RETURN(token.content, StringField(entry, "content"));
  }
  if (token.content.empty()) return InvalidArgument("a token is empty");
  KVRELAY_ASSIGN_OR_RETURN(token.special, BoolField(entry, "special", false));
  token.special |= always_special;
  KVRELAY_ASSIGN_OR_RETURN(token.normalized, BoolField(entry, "normalized", !token.special));
  KVRELAY_ASSIGN_OR_RETURN(token.lstrip, BoolField(entry, "lstrip", false));
  KVRELAY_ASSIGN_OR_RETURN(token.rstrip, BoolField(entry, "rstrip", false));
  KVRELAY_ASSIGN_OR_RETURN(token.single_word, BoolField(entry, "single_word", false));
  return token;
}

// Returns the first value that is present and not empty. Configurations write "no token" as null or
// as "".
const Json* FirstSet(std::initializer_list<const Json*> values) {
  for (const Json* value : values) {
    if (value == nullptr || value->empty()) continue;
    if (!value->is_string() || !value->get_ref<const std::string&>().empty()) return value;
  }
  return nullptr;
}

}  // namespace

absl::Status AddedTokenReader::ReadTokenizerJson(const Json& file) {
  if (FindMember(file, "added_tokens") == nullptr) return absl::OkStatus();
  KVRELAY_ASSIGN_OR_RETURN(const std::span<const Json> entries, ListField(file, "added_tokens"));
  for (const Json& entry : entries) {
    const absl::StatusOr<int> id = IndexField(entry, "id");
    KVRELAY_RETURN_IF_ERROR(
        Annotate(id.ok() ? AddNumbered(entry, *id) : id.status(), "added_tokens"));
  }
  return absl::OkStatus();
}

absl::Status AddedTokenReader::ReadConfig(const Json& config, const Json& special_tokens_map) {
  KVRELAY_ASSIGN_OR_RETURN(const bool split, BoolField(config, "split_special_tokens", false));
  if (split) return Unimplemented("split_special_tokens is not supported; set it to false");

  // added_tokens_decoder is the newer form. If it is present, special_tokens_map.json is ignored.
  const Json* table = FindMember(config, "added_tokens_decoder");
  if (table != nullptr) {
    KVRELAY_RETURN_IF_ERROR(Annotate(AddDecoderTable(*table), "added_tokens_decoder"));
  }
  const auto in_map = [&](std::string_view key) {
    return table == nullptr ? FindMember(special_tokens_map, key) : nullptr;
  };

  for (const std::string_view role : kTokenRoles) {
    const Json* entry = FirstSet({in_map(role), FindMember(config, role)});
    if (entry == nullptr) continue;
    const absl::StatusOr<Token> id = AddSpecial(*entry, /*has_role=*/true);
    if (!id.ok()) return Annotate(id.status(), role);
    if (role == "bos_token") bos_token_ = *id;
    if (role == "eos_token") eos_token_ = *id;
  }
  for (const auto& [key, entry] : config.get_ref<const Json::object_t&>()) {
    if (key.ends_with("_token") && entry.is_string() && FirstSet({&entry}) != nullptr &&
        !IsTokenRole(key)) {
      KVRELAY_RETURN_IF_ERROR(AddModelSpecific(key, entry));
    }
  }
  const Json* extras = FirstSet(
      {FindMember(config, "extra_special_tokens"), FindMember(config, "additional_special_tokens"),
       in_map("extra_special_tokens"), in_map("additional_special_tokens")});
  if (extras == nullptr) return absl::OkStatus();
  return Annotate(AddSpecials(*extras), "additional special tokens");
}

absl::StatusOr<Token> AddedTokenReader::Add(AddedToken token) {
  if (const auto known = index_of_content_.find(token.content); known != index_of_content_.end()) {
    AddedToken& slot = tokens_[known->second];
    token.id = slot.id;
    token.special |= slot.special;
    slot = std::move(token);
    return slot.id;
  }
  token.id = vocabulary_.Find(token.content).value_or(next_id_);
  if (const auto owner = vocabulary_.TextOf(token.id); owner && *owner != token.content) {
    return InvalidArgument("\"", token.content, "\" would share the id ", token.id, " with \"",
                           *owner, "\", because the vocabulary's ids have gaps");
  }
  next_id_ = std::max(next_id_, token.id + 1);
  index_of_content_.emplace(token.content, tokens_.size());
  return tokens_.emplace_back(std::move(token)).id;
}

absl::Status AddedTokenReader::AddNumbered(const Json& entry, Token stated_id) {
  KVRELAY_ASSIGN_OR_RETURN(const AddedToken token, ParseToken(entry, /*always_special=*/false));
  KVRELAY_ASSIGN_OR_RETURN(const Token id, Add(token));
  if (id == stated_id) return absl::OkStatus();
  // Hugging Face renumbers it silently, and there is no telling which id the model learned.
  return InvalidArgument("\"", token.content, "\" is listed with the id ", stated_id,
                         ", but its place in the vocabulary gives it ", id,
                         "; save the tokenizer again with transformers");
}

absl::Status AddedTokenReader::AddDecoderTable(const Json& table) {
  if (!table.is_object()) return InvalidArgument("must be an object");
  std::map<Token, const Json*> by_id;
  for (const auto& [key, entry] : table.get_ref<const Json::object_t&>()) {
    Token id = 0;
    if (!absl::SimpleAtoi(key, &id)) return InvalidArgument("the key \"", key, "\" is not an id");
    by_id[id] = &entry;
  }
  for (const auto& [id, entry] : by_id) KVRELAY_RETURN_IF_ERROR(AddNumbered(*entry, id));
  return absl::OkStatus();
}

absl::StatusOr<Token> AddedTokenReader::AddSpecial(const Json& entry, bool has_role) {
  KVRELAY_ASSIGN_OR_RETURN(AddedToken token, ParseToken(entry, /*always_special=*/true));
  const auto known = index_of_content_.find(token.content);
  if (known == index_of_content_.end()) return Add(std::move(token));
  AddedToken& slot = tokens_[known->second];
  slot.special |= has_role;
  return slot.id;
}

absl::Status AddedTokenReader::AddSpecials(const Json& list) {
  if (list.is_object()) {
    for (const auto& [key, entry] : list.get_ref<const Json::object_t&>()) {
      KVRELAY_RETURN_IF_ERROR(AddModelSpecific(key, entry));
    }
    return absl::OkStatus();
  }
  if (!list.is_array()) return InvalidArgument("must be a list or an object");
  for (const Json& entry : list) {
    KVRELAY_RETURN_IF_ERROR(AddSpecial(entry, /*has_role=*/false).status());
  }
  return absl::OkStatus();
}

absl::Status AddedTokenReader::AddModelSpecific(std::string_view key, const Json& entry) {
  const Token fresh_id = next_id_;
  const absl::StatusOr<Token> id = AddSpecial(entry, /*has_role=*/true);
  if (!id.ok() || *id != fresh_id) return Annotate(id.status(), key);
  // Its id would depend on the order of an object's keys.
  return InvalidArgument(key, " \"", tokens_.back().content,
                         "\" has no id; save the tokenizer again with transformers");
}

}  // namespace kvrelay
