#include "common/text/chat_tokenizer.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>

#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/text/pipeline/encoding.h"
#include "common/text/pipeline/parts.h"
#include "common/text/pipeline/unicode.h"

namespace kvrelay {
namespace {

// Some vocabularies have added tokens for line breaks. Those are ordinary text, not control tokens.
bool IsBlank(std::string_view text) {
  while (!text.empty() && IsWhitespace(CodePointOf(FirstCharacter(text)))) {
    text.remove_prefix(FirstCharacter(text).size());
  }
  return text.empty();
}

bool AnyContains(std::span<const std::string> texts, std::string_view part) {
  return std::ranges::any_of(
      texts, [&](const std::string& text) { return text.find(part) != std::string::npos; });
}

}  // namespace

struct ChatTokenizer::ControlTokens {
  ControlTokens(const AddedTokens& added_tokens, const ChatMarkup& markup) {
    for (const auto& [id, token] : added_tokens.by_id()) {
      const std::string& text = token.spelling;
      const bool is_reserved = token.special || AnyContains(markup.turn_breaks, text);
      const bool is_markup =
          markup.listed_tokens
              ? std::ranges::count(*markup.listed_tokens, text) > 0
              : !IsBlank(text) && (is_reserved || AnyContains(markup.literals, text));
      if (!token.special && !is_markup) continue;
      trie.Insert(text, id);
      least_trusted_writer[id] = is_reserved ? Source::kTemplate : Source::kAnswer;
    }
  }

  int CountIn(std::span<const Token> tokens) const {
    return std::ranges::count_if(tokens,
                                 [&](Token id) { return least_trusted_writer.contains(id); });
  }

  TokenTrie trie;
  absl::flat_hash_map<Token, Source> least_trusted_writer;
};

// Collects the tokens of one chat. As in transformers, the chat is cut around each control token
// that has to stay text, and the pieces are encoded one by one.
class ChatTokenizer::Writer {
 public:
  Writer(const ChatTokenizer& owner, Position position, int max_tokens)
      : owner_(owner), position_(position), out_(owner.parts_, max_tokens) {}

  // `text` holds `num_allowed` control tokens. The tokenizer finds more only if normalisation makes
  // one out of other characters.
  absl::Status AppendText(std::string_view text, int num_allowed) {
    KVRELAY_ASSIGN_OR_RETURN(const Piece piece, Encode(text, &Encoding::AppendText));
    position_ = Position::kContinuesText;
    if (piece.num_control_matches > num_allowed) {
      return InvalidArgument(
          "the chat holds text that the tokenizer normalises to a control token; reword it, or set "
          "parse_control_tokens if that is meant");
    }
    return out_.AppendTokens(piece.tokens);
  }

  absl::Status AppendSpelledOut(std::string_view text) {
    KVRELAY_ASSIGN_OR_RETURN(const Piece piece,
                             Encode(text, &Encoding::AppendTextWithoutAddedTokens));
    if (owner_.control_->CountIn(piece.tokens) == 0 || CountCharacters(text) == 1) {
      return out_.AppendTokens(piece.tokens);
    }
    // This vocabulary's merges would rebuild the control token, so each character is encoded alone.
    for (; !text.empty(); text.remove_prefix(FirstCharacter(text).size())) {
      KVRELAY_RETURN_IF_ERROR(AppendSpelledOut(FirstCharacter(text)));
    }
    return absl::OkStatus();
  }

  std::vector<Token> Finish() && { return std::move(out_).TakeTokens(); }

 private:
  using Method = absl::Status (Encoding::*)(std::string_view);

  struct Piece {
    std::vector<Token> tokens;
    int num_control_matches = 0;
  };

  // Some tokenizers put a space before a text. A later piece is therefore encoded after a line
  // break, which takes that space and is dropped again, unless it has merged with the piece.
  absl::StatusOr<Piece> Encode(std::string_view text, Method method) const {
    if (text.empty()) return Piece();
    const size_t room = out_.num_tokens_left();
    if (position_ == Position::kContinuesText) {
      const std::vector<Token>& line_break = owner_.line_break_;
      KVRELAY_ASSIGN_OR_RETURN(Piece piece,
                               EncodeAlone(Cat("\n", text), method, room + line_break.size()));
      const auto [unmatched, first] = std::ranges::mismatch(line_break, piece.tokens);
      if (unmatched == line_break.end()) {
        piece.tokens.erase(piece.tokens.begin(), first);
        return piece;
      }
    }
    return EncodeAlone(text, method, room);
  }

  absl::StatusOr<Piece> EncodeAlone(std::string_view text, Method method, size_t max_tokens) const {
    Encoding encoding(owner_.parts_, max_tokens);
    KVRELAY_RETURN_IF_ERROR((encoding.*method)(text));
    const int num_control_matches = owner_.control_->CountIn(encoding.matches());
    return Piece{std::move(encoding).TakeTokens(), num_control_matches};
  }

  const ChatTokenizer& owner_;
  Position position_;
  Encoding out_;
};

ChatTokenizer::ChatTokenizer(const Tokenizer& tokenizer, const ChatMarkup& markup)
    : parts_(*tokenizer.parts_),
      control_(std::make_unique<ControlTokens>(parts_.added_tokens, markup)),
      line_break_(
          tokenizer.Encode("\n", /*add_special_tokens=*/false).value_or(std::vector<Token>())) {}

ChatTokenizer::~ChatTokenizer() = default;

absl::StatusOr<std::vector<Token>> ChatTokenizer::Encode(const SourcedText& chat, Position position,
                                                         int max_tokens) const {
  const std::string_view text = chat.text();
  Writer writer(*this, position, max_tokens);
  if (chat.spans().empty()) {
    KVRELAY_RETURN_IF_ERROR(writer.AppendText(text, /*num_allowed=*/kNoTokenLimit));
    return std::move(writer).Finish();
  }
  size_t num_written = 0;  // Bytes.
  size_t num_searched = 0;
  int num_allowed = 0;
  while (const std::optional<TokenTrie::Match> match = control_->trie.Find(text, num_searched)) {
    const std::string& spelling = parts_.added_tokens.Find(match->id)->spelling;
    num_searched = match->offset + spelling.size();
    if (chat.SourceOf(match->offset, num_searched) <=
        control_->least_trusted_writer.at(match->id)) {
      ++num_allowed;
      continue;
    }
    KVRELAY_RETURN_IF_ERROR(writer.AppendText(text.substr(num_written, match->offset - num_written),
                                              std::exchange(num_allowed, 0)));
    KVRELAY_RETURN_IF_ERROR(writer.AppendSpelledOut(spelling));
    num_written = num_searched;
  }
  KVRELAY_RETURN_IF_ERROR(writer.AppendText(text.substr(num_written), num_allowed));
  return std::move(writer).Finish();
}

}  // namespace kvrelay
