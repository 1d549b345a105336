#include "common/chat/call_reader.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace kvrelay::chat {
namespace {

using enum CallStep::Kind;

// Whether more text could make `rest` start with `literal`.
bool MayBecome(std::string_view rest, std::string_view literal) {
  return rest.size() < literal.size() && literal.starts_with(rest);
}

}  // namespace

bool IsToolNameByte(char byte) {
  return absl::ascii_isalnum(byte) ||
         std::string_view("_-.:/").find(byte) != std::string_view::npos;
}

CallReader::CallReader(const AnswerSyntax& syntax, const CallPattern& pattern)
    : syntax_(syntax), pattern_(pattern) {
  const CallStep::Kind body = BodyOf(syntax.calls).kind;
  is_streaming_ = syntax.is_call_enforced && body != kXmlArguments && body != kBareArguments;
}

CallReader::State CallReader::Read(std::string_view text) {
  text_ = text;
  for (; step_index_ < pattern_.steps.size(); ++step_index_, step_begin_ = offset_) {
    const CallStep& step = pattern_.steps[step_index_];
    if (step.kind == kSpace || (step.kind == kLiteral && Trimmed(step.text).empty())) continue;
    if (offset_ == step_begin_) {
      while (offset_ < text_.size() && IsSpace(text_[offset_])) step_begin_ = ++offset_;
    }
    if (const State state = ReadStep(step); state != State::kComplete) return state;
    if (!TakeStep(step, text_.substr(step_begin_, offset_ - step_begin_))) return State::kMalformed;
  }
  return State::kComplete;
}

CallReader::State CallReader::ReadStep(const CallStep& step) {
  switch (step.kind) {
    case kLiteral:
    case kSpace:
      return ReadLiteral(Trimmed(step.text));
    case kName:
    case kCallId:
      return ReadWord();
    case kHeader:
    case kXmlArguments:
      return ReadUpTo(pattern_.steps[step_index_ + 1].text, step.kind == kXmlArguments);
    case kBareArguments:
      return ReadBareObject(step.text);
    default:
      return ReadJsonValue(step.kind == kJsonArguments);
  }
}

CallReader::State CallReader::ReadLiteral(std::string_view literal) {
  const std::string_view rest = text_.substr(offset_);
  if (MayBecome(rest, literal)) return State::kNeedsMore;
  if (!rest.starts_with(literal)) return State::kMalformed;
  offset_ += literal.size();
  return State::kComplete;
}

CallReader::State CallReader::ReadWord() {
  for (; offset_ < text_.size(); ++offset_) {
    if (!IsToolNameByte(text_[offset_])) return State::kComplete;
    if (offset_ - step_begin_ == kMaxToolNameBytes) return State::kMalformed;
  }
  return State::kNeedsMore;
}

CallReader::State CallReader::ReadUpTo(std::string_view literal, bool is_xml) {
  constexpr size_t kMaxHeaderBytes = 64;
  for (; !MayBecome(text_.substr(offset_), literal); ++offset_) {
    const std::string_view before = text_.substr(step_begin_, offset_ - step_begin_);
    // Inside a parameter, the tag that would end the function is data.
    if (text_.substr(offset_).starts_with(literal) &&
        (!is_xml || before.empty() || Trimmed(before).ends_with("</parameter>"))) {
      return State::kComplete;
    }
    if (!is_xml && before.size() == kMaxHeaderBytes) return State::kMalformed;
  }
  return State::kNeedsMore;
}

CallReader::State CallReader::ReadJsonValue(bool is_arguments) {
  while (offset_ < text_.size()) {
    const char byte = text_[offset_];
    const int depth_before = depth_;
    if (in_string_) {
      if (byte == '\n') return State::kMalformed;
      if (!IsTokenEdge(byte)) {
        in_string_ = is_escaped_ || byte != '"';
        is_escaped_ = !is_escaped_ && byte == '\\';
      }
    } else if (byte == '{' || byte == '[') {
      ++depth_;
    } else if (depth_ == 0 || byte == '<' || IsTokenEdge(byte)) {
      return State::kMalformed;
    } else if (byte == '}' || byte == ']') {
      --depth_;
    } else {
      in_string_ = byte == '"';
    }
    if (is_streaming_) StreamJsonByte(is_arguments, depth_before);
    ++offset_;
    if (depth_ == 0) return State::kComplete;
  }
  return State::kNeedsMore;
}

// The grammar has made sure that a call's name comes first, and that its one object is the
// arguments.
void CallReader::StreamJsonByte(bool is_arguments, int depth_before) {
  const int call_depth = is_arguments ? 0 : text_[step_begin_] == '[' ? 2 : 1;
  if (depth_ > depth_before && depth_ == call_depth && !unreported_begin_)
    unreported_begin_ = offset_;
  if (depth_ > depth_before && depth_before == call_depth && unreported_begin_) {
    if (!is_arguments) {
      const size_t end = text_.rfind("\",", offset_);
      const size_t begin = text_.rfind('"', end - 1) + 1;
      name_ = end == text_.npos ? "" : Unmarked(text_.substr(begin, end - begin));
    }
    calls_.push_back({.name = name_});
    unreported_begin_.reset();
  }
  if (std::max(depth_, depth_before) > call_depth && !calls_.empty() &&
      !IsTokenEdge(text_[offset_])) {
    calls_.back().arguments += text_[offset_];
  }
}

CallReader::State CallReader::ReadBareObject(std::string_view quote) {
  while (!MayBecome(text_.substr(offset_), quote)) {
    const char byte = text_[offset_];
    if (depth_ == 0 && byte != '{') return State::kMalformed;
    if (text_.substr(offset_).starts_with(quote)) {
      in_string_ = !in_string_;
      offset_ += quote.size();
      continue;
    }
    if (!in_string_ && IsTokenEdge(byte)) return State::kMalformed;
    ++offset_;
    if (!in_string_) depth_ += (byte == '{') - (byte == '}');
    if (depth_ == 0) return State::kComplete;
  }
  return State::kNeedsMore;
}

bool CallReader::TakeStep(const CallStep& step, std::string_view marked) {
  if (step.kind == kName) {
    name_ = marked;
    return syntax_.tools.contains(name_);
  }
  if (step.kind < kJsonCall || is_streaming_) return true;
  const std::string text = Unmarked(marked);
  if (step.kind == kJsonCall || step.kind == kJsonCallList) {
    calls_ = ReadJsonCalls(text).value_or(std::vector<ToolCall>());
    return !calls_.empty() && std::ranges::all_of(calls_, [this](const ToolCall& call) {
      return syntax_.tools.contains(call.name);
    });
  }
  const ParameterTypes& types = syntax_.tools.at(name_);
  std::optional<std::string> arguments;
  if (step.kind == kXmlArguments) arguments = ReadXmlArguments(text, types);
  if (step.kind == kBareArguments) arguments = ReadBareArguments(marked, step.text, types);
  if (step.kind == kJsonArguments && IsJsonObject(text)) arguments = text;
  if (arguments) calls_.push_back({.name = name_, .arguments = *arguments});
  return arguments.has_value();
}

}  // namespace kvrelay::chat
