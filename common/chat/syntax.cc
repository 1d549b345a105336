#include "common/chat/syntax.h"

#include <optional>
#include <utility>
#include <vector>

#include "common/chat/call_reader.h"

namespace kvrelay::chat {
namespace {

constexpr std::string_view kObjectStart = "{";

// SplitMix64's output function.
uint64_t Scramble(uint64_t bits) {
  bits += 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// Passes on the content or the reasoning, without the white space next to markup. Where markup
// stands between two texts, one run of white space is kept, so that words do not run together.
class SpaceTrimmer {
 public:
  void Write(char byte, std::string& out) {
    if (IsTokenEdge(byte)) return;
    if (IsSpace(byte)) {
      if (!drops_space_) space_ += byte;
      return;
    }
    out += space_;
    out += byte;
    space_.clear();
    has_text_ = true;
    follows_markup_ = drops_space_ = false;
  }

  void NoteMarkup() {
    if (!has_text_) space_.clear();
    follows_markup_ = true;
    drops_space_ = !has_text_ || !space_.empty();
  }

  void NoteEarlierText() { has_text_ = true; }

  void Finish(std::string& out) {
    if (!follows_markup_) out += std::exchange(space_, {});
  }

  // Whether there is nothing but white space since the start or the last markup.
  bool is_leading() const { return !has_text_ || follows_markup_; }

 private:
  std::string space_;  // Held back.
  bool has_text_ = false;
  bool follows_markup_ = false;
  bool drops_space_ = false;
};

class TableParser final : public ReplyParser {
 public:
  TableParser(const AnswerSyntax& syntax, uint64_t id_seed)
      : syntax_(syntax),
        id_seed_(id_seed),
        in_reasoning_(syntax.start == AnswerStart::kInReasoning) {
    const ReasoningFormat& reasoning = syntax.reasoning;
    const bool has_channels = !reasoning.next_message.empty();
    if (has_channels || (!reasoning.open.empty() && syntax.start == AnswerStart::kBeginning)) {
      openers_.push_back({.text = reasoning.open, .only_leads = true, .opens_reasoning = true});
    }
    if (has_channels) {
      openers_.push_back({reasoning.close});
      openers_.push_back({reasoning.next_message});
      for (const std::string& header : reasoning.content_headers) openers_.push_back({header});
    }
    for (const CallPattern& pattern : syntax.calls.patterns) {
      const CallStep& first = pattern.steps.front();
      openers_.push_back({first.kind == CallStep::Kind::kLiteral ? first.text : kObjectStart,
                          pattern.only_leads || syntax.is_content_constrained, &pattern});
    }
    if (syntax.is_continued) {
      (in_reasoning_ ? reasoning_ : content_).NoteEarlierText();
    } else if (in_reasoning_) {
      reasoning_.NoteMarkup();
    }
    if (syntax.start == AnswerStart::kAfterReasoning && !syntax.is_content_constrained)
      content_.NoteMarkup();
  }

  void Push(Token token, std::string_view text, ReplyDelta& delta) override {
    syntax_.markers.Append(token, text, held_);
    Advance(/*is_final=*/false, delta);
  }

  void Finish(ReplyDelta& delta) override {
    Advance(/*is_final=*/true, delta);
    content_.Finish(delta.content);
  }

 private:
  // A marker that means something in the content.
  struct Opener {
    std::string_view text;
    bool only_leads = false;
    const CallPattern* pattern = nullptr;
    bool opens_reasoning = false;
  };

  void Advance(bool is_final, ReplyDelta& delta) {
    std::string_view rest = held_;
    // Each of the three consumes some of `rest` or changes the state, or else returns false.
    while (!rest.empty() && (call_           ? ReadCall(rest, is_final, delta)
                             : in_reasoning_ ? ReadReasoning(rest, is_final, delta)
                                             : ReadContent(rest, is_final, delta))) {
    }
    held_.erase(0, held_.size() - rest.size());
  }

  bool ReadReasoning(std::string_view& rest, bool is_final, ReplyDelta& delta) {
    const std::string& close = syntax_.reasoning.close;
    if (rest.starts_with(close)) {
      rest.remove_prefix(close.size());
      in_reasoning_ = false;
      content_.NoteMarkup();
      return true;
    }
    if (!is_final && close.starts_with(rest)) return false;
    reasoning_.Write(rest.front(), delta.reasoning);
    rest.remove_prefix(1);
    return true;
  }

  bool ReadContent(std::string_view& rest, bool is_final, ReplyDelta& delta) {
    for (const Opener& opener : openers_) {
      if (opener.only_leads && !content_.is_leading()) continue;
      if (!rest.starts_with(opener.text)) {
        if (!is_final && opener.text.starts_with(rest)) return false;
        continue;
      }
      if (opener.pattern) {
        call_.emplace(syntax_, *opener.pattern);
        num_reported_calls_ = 0;
        return true;
      }
      rest.remove_prefix(opener.text.size());
      in_reasoning_ = opener.opens_reasoning;
      reasoning_.NoteMarkup();
      content_.NoteMarkup();
      return true;
    }
    content_.Write(rest.front(), delta.content);
    rest.remove_prefix(1);
    return true;
  }

  bool ReadCall(std::string_view& rest, bool is_final, ReplyDelta& delta) {
    using State = CallReader::State;
    const State state = call_->Read(rest);
    if (call_->is_streaming()) Report(delta);
    if (state == State::kNeedsMore && !is_final) return false;

    const std::string_view text =
        rest.substr(0, state == State::kNeedsMore ? rest.size() : call_->num_read());
    const bool is_allowed =
        syntax_.allows_parallel_calls || num_calls_ + call_->calls().size() == 1;
    size_t content_begin = 0;
    if (call_->is_streaming()) {
      content_begin = call_->unreported_begin().value_or(text.size());
    } else if (state == State::kComplete && is_allowed) {
      Report(delta);
      content_begin = text.size();
    }
    if (content_begin > 0) content_.NoteMarkup();
    for (const char byte : text.substr(content_begin)) content_.Write(byte, delta.content);
    rest.remove_prefix(text.size());
    call_.reset();
    return true;
  }

  // Passes on what is new in the calls of `call_`.
  void Report(ReplyDelta& delta) {
    const std::vector<ToolCall>& calls = call_->calls();
    if (num_reported_calls_ > 0) {
      const std::string& arguments = calls[num_reported_calls_ - 1].arguments;
      if (arguments.size() > num_reported_bytes_) {
        delta.calls.push_back(
            {.index = num_calls_ - 1, .arguments = arguments.substr(num_reported_bytes_)});
        num_reported_bytes_ = arguments.size();
      }
    }
    for (; num_reported_calls_ < calls.size(); ++num_reported_calls_, ++num_calls_) {
      const ToolCall& call = calls[num_reported_calls_];
      delta.calls.push_back(
          {num_calls_, MakeCallId(id_seed_, num_calls_), call.name, call.arguments});
      num_reported_bytes_ = call.arguments.size();
    }
  }

  const AnswerSyntax& syntax_;
  const uint64_t id_seed_;
  std::vector<Opener> openers_;
  std::string held_;  // Marked text that may be the start of a marker, or that belongs to `call_`.
  bool in_reasoning_;
  SpaceTrimmer content_;
  SpaceTrimmer reasoning_;
  std::optional<CallReader> call_;
  int num_calls_ = 0;
  size_t num_reported_calls_ = 0;  // Of `call_`.
  size_t num_reported_bytes_ = 0;  // Of the last call's arguments.
};

}  // namespace

std::unique_ptr<ReplyParser> AnswerSyntax::NewParser(uint64_t id_seed) const {
  return std::make_unique<TableParser>(*this, id_seed);
}

std::string MakeCallId(uint64_t seed, uint64_t index) {
  constexpr std::string_view kDigits =
      "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  std::string id;
  for (uint64_t bits = Scramble(Scramble(seed) + index); id.size() < 9; bits /= kDigits.size()) {
    id += kDigits[bits % kDigits.size()];
  }
  return id;
}

}  // namespace kvrelay::chat
