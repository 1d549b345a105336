#include "common/text/pipeline/read_steps.h"

#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "common/base/utf8.h"
#include "common/text/pipeline/json_fields.h"

namespace kvrelay {
namespace {

// GPT-2's way of cutting text, which the ByteLevel step has built in.
constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Unlike its regular expressions, Hugging Face's Digits step knows the numerals of Unicode 17.
constexpr std::string_view kDigit = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

using StepReader = std::function<absl::Status(std::string_view type, const Json& step)>;

// Reads the steps of a section in order. A Sequence keeps its own under `list_key`.
absl::Status ForEachStep(const Json& file, std::string_view section, std::string_view list_key,
                         const StepReader& read) {
  std::vector<const Json*> pending;
  if (const Json* root = FindMember(file, section)) pending.push_back(root);
  while (!pending.empty()) {
    const Json& step = *pending.back();
    pending.pop_back();
    const absl::StatusOr<std::string> type = StringField(step, "type");
    if (!type.ok()) return Annotate(type.status(), section);
    if (*type != "Sequence") {
      KVRELAY_RETURN_IF_ERROR(Annotate(read(*type, step), Cat(section, " ", *type)));
      continue;
    }
    const absl::StatusOr<std::span<const Json>> list = ListField(step, list_key);
    if (!list.ok()) return Annotate(list.status(), section);
    for (auto item = list->rbegin(); item != list->rend(); ++item) pending.push_back(&*item);
  }
  return absl::OkStatus();
}

absl::Status UnknownStep(std::string_view supported) {
  return Unimplemented("not supported; kvrelay reads ", supported);
}

absl::StatusOr<std::string> CharacterField(const Json& step, std::string_view key) {
  KVRELAY_ASSIGN_OR_RETURN(std::string text, StringField(step, key));
  if (text.empty() || FirstCharacter(text) != text) {
    return InvalidArgument("\"", key, "\" must be one character, not \"", text, "\"");
  }
  return text;
}

// Returns the step's pattern if it is of this kind, which is "String" or "Regex".
const std::string* FindPattern(const Json& step, std::string_view kind) {
  const Json* pattern = FindMember(step, "pattern");
  const Json* text = pattern == nullptr ? nullptr : FindMember(*pattern, kind);
  return text == nullptr ? nullptr : text->get_ptr<const std::string*>();
}

absl::StatusOr<Pattern> ReadPattern(const Json& step) {
  if (const std::string* text = FindPattern(step, "String")) return Pattern::FromLiteral(*text);
  if (const std::string* text = FindPattern(step, "Regex")) return Pattern::FromRegex(*text);
  return InvalidArgument("\"pattern\" must hold a String or a Regex");
}

// What the Metaspace pre-tokenizer and decoder have in common.
struct Metaspace {
  std::string replacement;
  bool prepends;
  bool first_word_only;
};

absl::StatusOr<Metaspace> ReadMetaspace(const Json& step) {
  KVRELAY_ASSIGN_OR_RETURN(std::string replacement, CharacterField(step, "replacement"));
  // Older files have this flag in place of a scheme.
  KVRELAY_ASSIGN_OR_RETURN(const bool add_prefix, BoolField(step, "add_prefix_space", true));
  KVRELAY_ASSIGN_OR_RETURN(const std::string scheme, StringField(step, "prepend_scheme", "always"));
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    return InvalidArgument("prepend_scheme \"", scheme, "\" is not always, first or never");
  }
  return Metaspace{std::move(replacement), add_prefix && scheme != "never", scheme == "first"};
}

absl::Status AddNormalizer(std::string_view type, const Json& step,
                           std::vector<Normalizer>& steps) {
  if (type == "NFC") {
    steps.push_back(NfcNormalizer());
  } else if (type == "Prepend") {
    KVRELAY_ASSIGN_OR_RETURN(std::string prefix, StringField(step, "prepend"));
    steps.push_back(PrependNormalizer(std::move(prefix)));
  } else if (type == "Replace") {
    KVRELAY_ASSIGN_OR_RETURN(Pattern pattern, ReadPattern(step));
    KVRELAY_ASSIGN_OR_RETURN(std::string content, StringField(step, "content"));
    steps.push_back(ReplaceNormalizer(std::move(pattern), std::move(content)));
  } else {
    return UnknownStep("NFC, Prepend and Replace");
  }
  return absl::OkStatus();
}

absl::Status AddSplitAt(absl::StatusOr<Pattern> pattern, SplitBehavior behavior,
                        std::vector<PreTokenizer>& steps, bool invert = false) {
  if (!pattern.ok()) return pattern.status();
  steps.push_back(SplitPreTokenizer(*std::move(pattern), behavior, invert));
  return absl::OkStatus();
}

absl::Status AddSplit(const Json& step, std::vector<PreTokenizer>& steps) {
  constexpr std::pair<std::string_view, SplitBehavior> kBehaviors[] = {
      {"Removed", SplitBehavior::kRemoved},
      {"Isolated", SplitBehavior::kIsolated},
      {"MergedWithPrevious", SplitBehavior::kMergedWithPrevious},
      {"MergedWithNext", SplitBehavior::kMergedWithNext},
      {"Contiguous", SplitBehavior::kContiguous}};
  KVRELAY_ASSIGN_OR_RETURN(const std::string wanted, StringField(step, "behavior"));
  KVRELAY_ASSIGN_OR_RETURN(const bool invert, BoolField(step, "invert", false));
  for (const auto& [name, behavior] : kBehaviors) {
    if (name == wanted) return AddSplitAt(ReadPattern(step), behavior, steps, invert);
  }
  return InvalidArgument("unknown behavior \"", wanted, "\"");
}

absl::Status AddDigits(const Json& step, std::vector<PreTokenizer>& steps) {
  KVRELAY_ASSIGN_OR_RETURN(const bool individual, BoolField(step, "individual_digits", false));
  return AddSplitAt(Pattern::FromRegex(kDigit),
                    individual ? SplitBehavior::kIsolated : SplitBehavior::kContiguous, steps);
}

absl::Status AddByteLevel(const Json& step, std::vector<PreTokenizer>& steps) {
  KVRELAY_ASSIGN_OR_RETURN(const bool add_prefix, BoolField(step, "add_prefix_space", true));
  KVRELAY_ASSIGN_OR_RETURN(const bool use_regex, BoolField(step, "use_regex", true));
  if (add_prefix) steps.push_back(PrefixPreTokenizer(" ", /*first_word_only=*/false));
  if (use_regex) {
    KVRELAY_RETURN_IF_ERROR(
        AddSplitAt(Pattern::FromRegex(kGpt2Words), SplitBehavior::kIsolated, steps));
  }
  steps.push_back(ByteAlphabetPreTokenizer());
  return absl::OkStatus();
}

absl::Status AddMetaspace(const Json& step, std::vector<PreTokenizer>& steps) {
  KVRELAY_ASSIGN_OR_RETURN(const Metaspace metaspace, ReadMetaspace(step));
  KVRELAY_ASSIGN_OR_RETURN(const bool split, BoolField(step, "split", true));
  steps.push_back(SpacePreTokenizer(metaspace.replacement));
  if (metaspace.prepends) {
    steps.push_back(PrefixPreTokenizer(metaspace.replacement, metaspace.first_word_only));
  }
  if (!split) return absl::OkStatus();
  return AddSplitAt(Pattern::FromLiteral(metaspace.replacement), SplitBehavior::kMergedWithNext,
                    steps);
}

// Appends the ids that a template's special token stands for.
absl::Status AddTemplateIds(const Json& step, const Json& special, std::vector<Token>& tokens) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string name, StringField(special, "id"));
  const Json* table = FindMember(step, "special_tokens");
  const Json* entry = table == nullptr ? nullptr : FindMember(*table, name);
  if (entry == nullptr) return InvalidArgument("\"special_tokens\" lacks \"", name, "\"");
  KVRELAY_ASSIGN_OR_RETURN(const std::span<const Json> ids, ListField(*entry, "ids"));
  for (const Json& value : ids) {
    const std::optional<int> id = AsIndex(value);
    if (!id) return InvalidArgument("the ids of \"", name, "\" must be integers from 0");
    tokens.push_back(*id);
  }
  return absl::OkStatus();
}

absl::Status ReadTemplate(const Json& step, Frame& frame) {
  KVRELAY_ASSIGN_OR_RETURN(const std::span<const Json> items, ListField(step, "single"));
  int num_texts = 0;
  for (const Json& item : items) {
    if (const Json* special = FindMember(item, "SpecialToken")) {
      KVRELAY_RETURN_IF_ERROR(
          AddTemplateIds(step, *special, num_texts == 0 ? frame.before : frame.after));
      continue;
    }
    const Json* text = FindMember(item, "Sequence");
    if (text == nullptr || StringField(*text, "id").value_or("") != "A") {
      return InvalidArgument("\"single\" may hold only special tokens and the Sequence A");
    }
    ++num_texts;
  }
  if (num_texts == 1) return absl::OkStatus();
  return Unimplemented("\"single\" must hold the text once, not ", num_texts, " times");
}

// Decoders can be streamed only in this order.
enum class DecoderStage { kSpelling, kBytes, kFused, kStripped };

absl::Status ReadStrip(const Json& step, TokenDecoder& decoder) {
  KVRELAY_ASSIGN_OR_RETURN(decoder.stripped, CharacterField(step, "content"));
  KVRELAY_ASSIGN_OR_RETURN(decoder.max_stripped, IndexField(step, "start"));
  KVRELAY_ASSIGN_OR_RETURN(const int stop, IndexField(step, "stop"));
  if (stop == 0) return absl::OkStatus();
  return Unimplemented("stripping the end of the text is not supported; \"stop\" must be 0");
}

absl::Status AddDecoder(std::string_view type, const Json& step, DecoderStage& stage,
                        TokenDecoder& decoder) {
  if (type == "Replace" && stage == DecoderStage::kSpelling) {
    const std::string* from = FindPattern(step, "String");
    if (from == nullptr || from->empty()) {
      return Unimplemented("\"pattern\" must be a String that is not empty");
    }
    KVRELAY_ASSIGN_OR_RETURN(const std::string to, StringField(step, "content"));
    decoder.replacements.push_back({*from, to, to});
  } else if (type == "Metaspace" && stage == DecoderStage::kSpelling) {
    KVRELAY_ASSIGN_OR_RETURN(const Metaspace metaspace, ReadMetaspace(step));
    decoder.replacements.push_back({metaspace.replacement, " ", metaspace.prepends ? "" : " "});
  } else if (type == "ByteFallback" && stage == DecoderStage::kSpelling) {
    decoder.byte_fallback = true;
    stage = DecoderStage::kBytes;
  } else if (type == "ByteLevel" && stage == DecoderStage::kSpelling) {
    decoder.byte_level = true;
    stage = DecoderStage::kFused;
  } else if (type == "Fuse" && stage != DecoderStage::kStripped) {
    stage = DecoderStage::kFused;
  } else if (type == "Strip" && stage == DecoderStage::kFused) {
    stage = DecoderStage::kStripped;
    return ReadStrip(step, decoder);
  } else {
    return UnknownStep(
        "Replace or Metaspace, ByteFallback or ByteLevel, Fuse, and Strip after Fuse, in that "
        "order");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Normalizer>> ReadNormalizers(const Json& file) {
  std::vector<Normalizer> steps;
  const auto read = [&](std::string_view type, const Json& step) {
    return AddNormalizer(type, step, steps);
  };
  KVRELAY_RETURN_IF_ERROR(ForEachStep(file, "normalizer", "normalizers", read));
  return steps;
}

absl::StatusOr<std::vector<PreTokenizer>> ReadPreTokenizers(const Json& file) {
  std::vector<PreTokenizer> steps;
  const auto read = [&](std::string_view type, const Json& step) {
    if (type == "ByteLevel") return AddByteLevel(step, steps);
    if (type == "Digits") return AddDigits(step, steps);
    if (type == "Metaspace") return AddMetaspace(step, steps);
    if (type == "Split") return AddSplit(step, steps);
    return UnknownStep("ByteLevel, Digits, Metaspace and Split");
  };
  KVRELAY_RETURN_IF_ERROR(ForEachStep(file, "pre_tokenizer", "pretokenizers", read));
  return steps;
}

absl::StatusOr<Frame> ReadPostProcessor(const Json& file) {
  Frame frame;
  int num_templates = 0;
  const auto read = [&](std::string_view type, const Json& step) {
    if (type == "ByteLevel") return absl::OkStatus();  // It changes offsets, never ids.
    if (type == "TemplateProcessing" && ++num_templates == 1) return ReadTemplate(step, frame);
    return UnknownStep("ByteLevel and one TemplateProcessing");
  };
  KVRELAY_RETURN_IF_ERROR(ForEachStep(file, "post_processor", "processors", read));
  return frame;
}

absl::StatusOr<TokenDecoder> ReadDecoder(const Json& file) {
  if (FindMember(file, "decoder") == nullptr) {
    return Unimplemented("there is no decoder, so tokens could not be turned back into text");
  }
  TokenDecoder decoder;
  DecoderStage stage = DecoderStage::kSpelling;
  const auto read = [&](std::string_view type, const Json& step) {
    return AddDecoder(type, step, stage, decoder);
  };
  KVRELAY_RETURN_IF_ERROR(ForEachStep(file, "decoder", "decoders", read));
  return decoder;
}

}  // namespace kvrelay
