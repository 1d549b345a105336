#include "common/model/gguf/tokenizer_json.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/model/gguf/metadata.h"
#include "common/model/gguf/splitters.h"

namespace kvrelay::gguf {
namespace {

// The values of tokenizer.ggml.token_type.
enum TokenType { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

constexpr std::string_view kSpace = "▁";  // As SentencePiece spells it.

// Finding a piece's merges takes time quadratic in its length. No real one comes near this.
constexpr size_t kMaxPieceBytes = 256;
// Of all merges together. Gemma's take 4 MB.
constexpr size_t kMaxMergeBytes = 32 << 20;

// GGUF has room for three end tokens, and converters often fill in only one. So, as in llama.cpp,
// those that end a turn in the usual chat formats count too.
constexpr std::string_view kEndTokens[] = {"<|eot_id|>", "<|eom_id|>",    "<|end_of_text|>",
                                           "<|im_end|>", "<|endoftext|>", "<|end|>",
                                           "<|return|>", "<|call|>",      "<end_of_turn>",
                                           "<eos>",      "<turn|>",       "<|tool_response>"};

constexpr std::string_view kStartTokens[] = {"<|im_start|>", "<start_of_turn>"};

bool IsTurnMarker(std::string_view text) {
  return text.starts_with('<') &&
         std::ranges::count(kEndTokens, text) + std::ranges::count(kStartTokens, text) > 0;
}

// The keys under tokenizer.ggml. Refusals are recorded in `keys`.
struct Vocabulary {
  Vocabulary(const Header& header, const std::string& origin)
      : keys(SettingsUnder(header, "tokenizer.ggml.", origin)),
        model(keys.Text("model", "")),
        texts(keys.Texts("tokens")),
        types(keys.Ints("token_type")) {
    if (texts.empty()) keys.Refuse("tokens", "a model needs its vocabulary");
    if (!types.empty() && types.size() != texts.size()) {
      keys.Refuse("token_type", Cat("there are ", texts.size(), " tokens"));
    }
    types.resize(texts.size(), kNormal);
    // The converter leaves these unmarked if a fine-tuned model's files do not list them.
    for (int id = 0; id < size(); ++id) {
      if (types[id] == kNormal && IsTurnMarker(texts[id])) types[id] = kControl;
    }
  }

  int size() const { return static_cast<int>(texts.size()); }
  bool is_sentencepiece() const { return model == "llama"; }

  // Whether the token is found in text as a whole, before that is cut into words.
  bool IsAdded(int id) const {
    return !texts[id].empty() &&
           (types[id] == kUnknown || types[id] == kControl || types[id] == kUserDefined);
  }

  // The token of a role such as "eos". SentencePiece has defaults for three of them.
  std::optional<int> Find(std::string_view role) {
    const std::string key = Cat(role, "_token_id");
    const double usual = role == "unknown" ? 0 : role == "bos" ? 1 : role == "eos" ? 2 : -1;
    const double id = keys.Number(key, is_sentencepiece() ? usual : -1, -1, UINT32_MAX);
    if (id < 0 || id == UINT32_MAX) return std::nullopt;
    if (id < size()) return static_cast<int>(id);
    keys.Refuse(key, Cat("there are ", size(), " tokens"));
    return std::nullopt;
  }

  Settings keys;
  std::string model;
  std::vector<std::string> texts;
  std::vector<int> types;
};

Json Step(std::string_view type, Json fields = Json::object()) {
  fields["type"] = type;
  return fields;
}

Json Replace(std::string_view from, std::string_view to) {
  return Step("Replace", {{"pattern", {{"String", from}}}, {"content", to}});
}

Json MakeIds(Vocabulary& vocabulary) {
  Json ids = Json::object();
  for (int id = 0; id < vocabulary.size(); ++id) {
    const std::string& text = vocabulary.texts[id];
    // The converter pads the vocabulary to the size of the embedding.
    if (text.empty() || (text.starts_with("[PAD") && text == Cat("[PAD", id, "]"))) continue;
    if (ids.emplace(text, static_cast<unsigned>(id)).second) continue;
    vocabulary.keys.Refuse("tokens",
                           Cat("its tokens ", ids[text].get<int>(), " and ", id, " are equal"));
  }
  return ids;
}

Json MakeAddedTokens(const Vocabulary& vocabulary, const Json& ids, bool is_phi3) {
  Json tokens = Json::array();
  for (int id = 0; id < vocabulary.size(); ++id) {
    const std::string& text = vocabulary.texts[id];
    if (!vocabulary.IsAdded(id) || !ids.contains(text)) continue;
    // The converter marks Gemma 4's markup as plain, so that llama.cpp prints it.
    const bool is_markup =
        vocabulary.model == "gemma4" && (text.starts_with("<|") || text.ends_with("|>"));
    // GGUF cannot say that a token swallows the spaces after it, as most of Phi-3's do.
    const bool strips = is_phi3 && text != "<unk>" && text != "<s>" && text != "<|endoftext|>";
    tokens.push_back({{"id", static_cast<unsigned>(id)},
                      {"content", text},
                      {"special", vocabulary.types[id] != kUserDefined || is_markup},
                      {"normalized", false},
                      {"rstrip", strips}});
  }
  return tokens;
}

// SentencePiece joins the two neighbours whose union has the highest score. So every way of cutting
// a piece into two others is a merge, and merges rank as their pieces do.
Json MergesFromScores(Vocabulary& vocabulary) {
  std::vector<double> scores = vocabulary.keys.Numbers("scores", -1e30, 1e30);
  if (std::ssize(scores) != vocabulary.size()) {
    vocabulary.keys.Refuse("scores", Cat("there are ", vocabulary.size(), " tokens"));
    return Json::array();
  }
  std::unordered_map<std::string_view, int> ids;
  std::vector<int> pieces;
  for (int id = 0; id < vocabulary.size(); ++id) {
    if (vocabulary.types[id] != kNormal && vocabulary.types[id] != kUserDefined) continue;
    if (vocabulary.texts[id].starts_with("[PAD")) continue;
    ids.emplace(vocabulary.texts[id], id);
    pieces.push_back(id);
  }
  std::ranges::stable_sort(pieces, std::greater(), [&](int id) { return scores[id]; });
  Json merges = Json::array();
  size_t merge_bytes = 0;
  for (const int id : pieces) {
    const std::string_view piece = vocabulary.texts[id];
    if (piece.size() > kMaxPieceBytes) {
      vocabulary.keys.Refuse("tokens",
                             Cat("token ", id, " has more than ", kMaxPieceBytes, " bytes"));
      break;
    }
    std::set<std::pair<int, int>> cuts;
    for (size_t cut = 1; cut < piece.size(); ++cut) {
      const auto left = ids.find(piece.substr(0, cut)), right = ids.find(piece.substr(cut));
      if (left != ids.end() && right != ids.end()) cuts.emplace(left->second, right->second);
    }
    merge_bytes += cuts.size() * piece.size();
    if (merge_bytes > kMaxMergeBytes) {
      vocabulary.keys.Refuse("tokens",
                             Cat("their merges would take over ", kMaxMergeBytes, " bytes"));
      break;
    }
    for (const auto& [left, right] : cuts) {
      merges.push_back(Json::array({vocabulary.texts[left], vocabulary.texts[right]}));
    }
  }
  return merges;
}

// Returns whether the tokenizer adds BOS by default, as does the function after this one.
bool AddByteLevelSteps(Vocabulary& vocabulary, Json& file) {
  const Splitter* const splitter = FindSplitter(vocabulary.keys.Text("pre", ""));
  if (splitter == nullptr) {
    vocabulary.keys.RefuseUnsupported(
        "pre", Cat("it must say how text is cut into words, as one of ", ListSplitters(),
                   "; if the file is old, convert the model again"));
    return false;
  }
  Json steps = Json::array();
  if (splitter->isolates_digits) steps.push_back(Step("Digits", {{"individual_digits", true}}));
  if (!splitter->pattern.empty()) {
    steps.push_back(
        Step("Split", {{"pattern", {{"Regex", splitter->pattern}}}, {"behavior", "Isolated"}}));
  }
  steps.push_back(
      Step("ByteLevel", {{"add_prefix_space", false}, {"use_regex", splitter->pattern.empty()}}));
  if (splitter->normalizes) file["normalizer"] = Step("NFC");
  file["pre_tokenizer"] = Step("Sequence", {{"pretokenizers", steps}});
  file["decoder"] = Step("ByteLevel");
  file["model"]["ignore_merges"] = splitter->ignores_merges;
  return splitter->adds_bos;
}

bool AddSentencePieceSteps(Vocabulary& vocabulary, Json& file) {
  Json normalizers = Json::array({Replace(" ", kSpace)});
  Json decoders = Json::array({Replace(kSpace, " "), Step("ByteFallback"), Step("Fuse")});
  if (vocabulary.keys.Flag("add_space_prefix", vocabulary.is_sentencepiece())) {
    normalizers.insert(normalizers.begin(), Step("Prepend", {{"prepend", kSpace}}));
    decoders.push_back(Step("Strip", {{"content", " "}, {"start", 1U}, {"stop", 0U}}));
  }
  file["normalizer"] = Step("Sequence", {{"normalizers", normalizers}});
  file["decoder"] = Step("Sequence", {{"decoders", decoders}});
  file["model"].update({{"byte_fallback", true}, {"fuse_unk", true}});
  if (const auto id = vocabulary.Find("unknown"))
    file["model"]["unk_token"] = vocabulary.texts[*id];
  return true;
}

// What goes around a text.
Json MakeFrame(Vocabulary& vocabulary, bool adds_bos_by_default) {
  Json frame = Step("TemplateProcessing");
  const auto add = [&](const std::string& role, bool by_default) {
    const std::optional<int> id = vocabulary.Find(role);
    // Gemma 4 needs BOS, and llama.cpp too adds it although early files say not to.
    const bool is_needed = role == "bos" && vocabulary.model == "gemma4";
    if (!id || !(is_needed || vocabulary.keys.Flag(Cat("add_", role, "_token"), by_default)))
      return;
    frame["single"].push_back({{"SpecialToken", {{"id", role}}}});
    frame["special_tokens"][role]["ids"] = Json::array({static_cast<unsigned>(*id)});
  };
  add("bos", adds_bos_by_default);
  frame["single"].push_back({{"Sequence", {{"id", "A"}}}});
  add("eos", false);
  return frame;
}

}  // namespace

absl::StatusOr<Json> MakeTokenizerJson(const Header& header, const std::string& origin) {
  Vocabulary vocabulary(header, origin);
  if (vocabulary.model != "gpt2" && vocabulary.model != "llama" && vocabulary.model != "gemma4") {
    vocabulary.keys.RefuseUnsupported("model", "the supported ones are gpt2, llama and gemma4");
  }
  KVRELAY_RETURN_IF_ERROR(vocabulary.keys.status());
  Json file = {{"model", Step("BPE")}};
  const bool adds_bos = vocabulary.model == "gpt2" ? AddByteLevelSteps(vocabulary, file)
                                                   : AddSentencePieceSteps(vocabulary, file);
  file["post_processor"] = MakeFrame(vocabulary, adds_bos);
  Json& model = file["model"];
  model["vocab"] = MakeIds(vocabulary);
  if (vocabulary.is_sentencepiece()) {
    model["merges"] = MergesFromScores(vocabulary);
  } else {
    if (!vocabulary.keys.Has("merges")) vocabulary.keys.Refuse("merges", "this tokenizer needs it");
    model["merges"] = vocabulary.keys.Texts("merges");
  }
  const bool is_phi3 = vocabulary.is_sentencepiece() && ArchitectureOf(header) == "phi3";
  file["added_tokens"] = MakeAddedTokens(vocabulary, model["vocab"], is_phi3);
  KVRELAY_RETURN_IF_ERROR(vocabulary.keys.status());
  return file;
}

absl::StatusOr<Json> MakeTokenizerConfig(const Header& header, const std::string& origin) {
  Vocabulary vocabulary(header, origin);
  Json config = Json::object();
  for (const auto& [role, key] : {std::pair("bos", "bos_token"),
                                  {"eos", "eos_token"},
                                  {"unknown", "unk_token"},
                                  {"padding", "pad_token"}}) {
    // Naming an ordinary token here would make it special.
    const std::optional<int> id = vocabulary.Find(role);
    if (id && vocabulary.IsAdded(*id)) config[key] = vocabulary.texts[*id];
  }
  KVRELAY_RETURN_IF_ERROR(vocabulary.keys.status());
  Settings templates = SettingsUnder(header, "tokenizer.chat_template", origin);
  for (const auto& [name, key] : {std::pair("default", ""), {"tool_use", ".tool_use"}}) {
    if (!templates.Has(key)) continue;
    config["chat_template"].push_back({{"name", name}, {"template", templates.Text(key, "")}});
  }
  KVRELAY_RETURN_IF_ERROR(templates.status());
  return config;
}

absl::StatusOr<Json> MakeGenerationConfig(const Header& header, const std::string& origin) {
  Vocabulary vocabulary(header, origin);
  Json config = {{"eos_token_id", Json::array()},
                 {"suppress_tokens", vocabulary.keys.Ints("suppress_tokens")}};
  if (const std::optional<int> id = vocabulary.Find("bos")) config["bos_token_id"] = *id;
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const std::optional<int> id = vocabulary.Find(role)) config["eos_token_id"].push_back(*id);
  }
  // In gpt-oss's format, <|end|> closes a message in the middle of a turn.
  const bool is_harmony = std::ranges::count(vocabulary.texts, "<|return|>") > 0;
  for (int id = 0; id < vocabulary.size(); ++id) {
    const std::string& text = vocabulary.texts[id];
    if (is_harmony && text == "<|end|>") continue;
    if (std::ranges::count(kEndTokens, text) > 0) config["eos_token_id"].push_back(id);
  }
  KVRELAY_RETURN_IF_ERROR(vocabulary.keys.status());
  for (const auto& [name, key] : {std::pair("temperature", "temp"),
                                  {"top_k", "top_k"},
                                  {"top_p", "top_p"},
                                  {"min_p", "min_p"},
                                  {"repetition_penalty", "penalty_repeat"}}) {
    const auto found = header.metadata.find(Cat("general.sampling.", key));
    if (found != header.metadata.end()) config[name] = found->second.ToJson();
  }
  return config;
}

}  // namespace kvrelay::gguf
