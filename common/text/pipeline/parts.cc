#include "common/text/pipeline/parts.h"

#include <algorithm>
#include <string>
#include <utility>

#include "common/text/pipeline/json_fields.h"
#include "common/text/pipeline/read_added_tokens.h"
#include "common/text/pipeline/read_steps.h"
#include "common/text/pipeline/vocab_and_merges.h"

namespace kvrelay {
namespace {

// Limits the size of the table that one stray, very large id could cause.
constexpr size_t kMaxUnusedIds = 1 << 20;

absl::StatusOr<Vocabulary> ReadVocabulary(const Json& model) {
  const Json* vocab = FindMember(model, "vocab");
  if (vocab == nullptr || !vocab->is_object() || vocab->empty()) {
    return InvalidArgument("\"vocab\" must be an object that gives each token's id");
  }
  std::vector<std::optional<std::string>> texts(vocab->size());
  for (const auto& [text, value] : vocab->get_ref<const Json::object_t&>()) {
    const std::optional<int> id = AsIndex(value);
    if (!id || *id >= vocab->size() + kMaxUnusedIds) {
      return InvalidArgument("the id of \"", text, "\" is no integer or is out of range");
    }
    if (*id >= texts.size()) texts.resize(*id + 1);
    if (texts[*id]) {
      return InvalidArgument("\"", *texts[*id], "\" and \"", text, "\" share the id ", *id);
    }
    texts[*id] = text;
  }
  return Vocabulary(std::move(texts));
}

absl::Status CheckPlainBpe(const Json& model) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string type, StringField(model, "type", "BPE"));
  if (type != "BPE") return Unimplemented(type, " is not supported; kvrelay reads BPE");
  const Json* dropout = FindMember(model, "dropout");
  if (dropout != nullptr && *dropout != 0) {
    return Unimplemented("dropout is not supported; set it to null");
  }
  for (const std::string_view key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    KVRELAY_ASSIGN_OR_RETURN(const std::string affix, StringField(model, key, ""));
    if (!affix.empty()) return Unimplemented(key, " \"", affix, "\" is not supported");
  }
  return absl::OkStatus();
}

absl::StatusOr<Bpe::Options> ReadBpeOptions(const Json& model, const Vocabulary& vocabulary) {
  Bpe::Options options;
  KVRELAY_ASSIGN_OR_RETURN(options.byte_fallback, BoolField(model, "byte_fallback", false));
  KVRELAY_ASSIGN_OR_RETURN(options.fuse_unknown, BoolField(model, "fuse_unk", false));
  KVRELAY_ASSIGN_OR_RETURN(options.ignore_merges, BoolField(model, "ignore_merges", false));
  KVRELAY_ASSIGN_OR_RETURN(const std::string unknown, StringField(model, "unk_token", ""));
  if (unknown.empty()) return options;
  options.unknown = vocabulary.Find(unknown);
  if (options.unknown) return options;
  return InvalidArgument("unk_token \"", unknown, "\" is not in the vocabulary");
}

// A merge is written "a b" or ["a", "b"].
absl::Status ReadMerge(const Json& merge, Bpe& bpe) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return bpe.AddMerge(merge[0].get_ref<const std::string&>(),
                        merge[1].get_ref<const std::string&>());
  }
  if (!merge.is_string()) return InvalidArgument("a merge must be a string or a pair of strings");
  const std::string_view line = merge.get_ref<const std::string&>();
  if (line.starts_with("#version")) return absl::OkStatus();
  const size_t space = line.find(' ');
  if (space == std::string_view::npos || space != line.rfind(' ')) {
    return InvalidArgument("the merge \"", line, "\" must have exactly one space");
  }
  return bpe.AddMerge(line.substr(0, space), line.substr(space + 1));
}

absl::StatusOr<Bpe> ReadBpe(const Json& model) {
  KVRELAY_RETURN_IF_ERROR(CheckPlainBpe(model));
  KVRELAY_ASSIGN_OR_RETURN(Vocabulary vocabulary, ReadVocabulary(model));
  KVRELAY_ASSIGN_OR_RETURN(const Bpe::Options options, ReadBpeOptions(model, vocabulary));
  KVRELAY_ASSIGN_OR_RETURN(const std::span<const Json> merges, ListField(model, "merges"));
  Bpe bpe(std::move(vocabulary), options);
  for (const Json& merge : merges) KVRELAY_RETURN_IF_ERROR(ReadMerge(merge, bpe));
  return bpe;
}

// Everything but the added tokens.
absl::Status ReadStages(const Json& file, TokenizerParts& parts) {
  const Json* model = FindMember(file, "model");
  if (model == nullptr) return InvalidArgument("there is no \"model\"");
  absl::StatusOr<Bpe> bpe = ReadBpe(*model);
  if (!bpe.ok()) return Annotate(bpe.status(), "model");
  parts.bpe = *std::move(bpe);
  KVRELAY_ASSIGN_OR_RETURN(parts.normalizers, ReadNormalizers(file));
  KVRELAY_ASSIGN_OR_RETURN(parts.pre_tokenizers, ReadPreTokenizers(file));
  KVRELAY_ASSIGN_OR_RETURN(parts.frame, ReadPostProcessor(file));
  KVRELAY_ASSIGN_OR_RETURN(parts.decoder, ReadDecoder(file));
  return absl::OkStatus();
}

// Takes in the added tokens, and works out what depends on the whole vocabulary.
absl::Status Complete(std::span<const AddedToken> added_tokens, TokenizerParts& parts) {
  const Vocabulary& vocabulary = parts.bpe.vocabulary();
  parts.vocab_size = vocabulary.id_limit();
  for (AddedToken token : added_tokens) {
    token.spelling = token.content;
    if (token.normalized) {
      KVRELAY_ASSIGN_OR_RETURN(token.content, Normalize(parts.normalizers, token.content));
      if (token.content.empty()) {
        return InvalidArgument("the added token ", token.id, " normalises to nothing");
      }
    }
    parts.vocab_size = std::max(parts.vocab_size, token.id + 1);
    parts.added_tokens.Add(std::move(token));
  }

  for (const std::vector<Token>* side : {&parts.frame.before, &parts.frame.after}) {
    for (const Token id : *side) {
      if (id < parts.vocab_size) continue;
      return InvalidArgument("post_processor adds the id ", id, ", but the vocabulary has only ",
                             parts.vocab_size);
    }
  }
  return absl::OkStatus();
}

// Without a post-processor, the configuration says what goes around a text.
absl::Status ReadFrame(const Json& config, const AddedTokenReader& added, Frame& frame) {
  KVRELAY_ASSIGN_OR_RETURN(const bool add_bos, BoolField(config, "add_bos_token", false));
  KVRELAY_ASSIGN_OR_RETURN(const bool add_eos, BoolField(config, "add_eos_token", false));
  if (add_bos && added.bos_token()) frame.before = {*added.bos_token()};
  if (add_eos && added.eos_token()) frame.after = {*added.eos_token()};
  return absl::OkStatus();
}

// This key is refused, because which file transformers then reads depends on its own version.
absl::Status CheckNoVersionedFiles(const Json& config) {
  const Json* names = FindMember(config, "fast_tokenizer_files");
  if (names == nullptr) return absl::OkStatus();
  for (const Json& name : *names) {
    if (name == "tokenizer.json") continue;
    return Unimplemented("fast_tokenizer_files names ", name.dump(),
                         ", but only tokenizer.json is read; copy that file over tokenizer.json "
                         "and remove the key");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<TokenizerParts>> LoadTokenizerParts(const ModelFiles& files) {
  const bool has_vocab = !files.Has("tokenizer.json") && files.Has("vocab.json");
  const std::string path =
      files.PathOf(has_vocab ? "vocab.json with merges.txt" : "tokenizer.json");
  const std::string config_path = files.PathOf("tokenizer_config.json");
  const std::string map_path = files.PathOf("special_tokens_map.json");
  KVRELAY_ASSIGN_OR_RETURN(Json config, files.ReadOptionalObject("tokenizer_config.json"));
  KVRELAY_RETURN_IF_ERROR(Annotate(CheckNoVersionedFiles(config), config_path));
  KVRELAY_ASSIGN_OR_RETURN(const Json map, files.ReadOptionalObject("special_tokens_map.json"));
  KVRELAY_ASSIGN_OR_RETURN(const Json file, has_vocab ? ReadVocabAndMerges(files, map, config)
                                                      : files.ReadObject("tokenizer.json"));

  auto parts = std::make_unique<TokenizerParts>();
  KVRELAY_RETURN_IF_ERROR(Annotate(ReadStages(file, *parts), path));
  AddedTokenReader added(parts->bpe.vocabulary());
  KVRELAY_RETURN_IF_ERROR(Annotate(added.ReadTokenizerJson(file), path));
  KVRELAY_RETURN_IF_ERROR(Annotate(added.ReadConfig(config, map),
                                   map.empty() ? config_path : Cat(config_path, " or ", map_path)));
  if (has_vocab) {
    KVRELAY_RETURN_IF_ERROR(Annotate(ReadFrame(config, added, parts->frame), config_path));
  }
  KVRELAY_RETURN_IF_ERROR(Annotate(Complete(added.tokens(), *parts), path));
  if (added.eos_token()) parts->eos_tokens = {*added.eos_token()};
  return parts;
}

}  // namespace kvrelay
