#include "common/text/template/runtime.h"

#include <algorithm>
#include <type_traits>

#include "common/base/units.h"
#include "common/text/template/error.h"

namespace kvrelay::jinja {

static_assert(std::is_trivially_destructible_v<Value>, "the arena runs no destructors");

template <typename T>
T* Runtime::Allocate(size_t count) {
  Charge(count * sizeof(T));
  return static_cast<T*>(arena_.allocate(std::max<size_t>(count, 1) * sizeof(T), alignof(T)));
}

// Appends in place if `left` has spare room after it. Values are views, so writing past the end of
// one changes none of them. Each spare room is used at most once.
template <typename T>
std::span<const T> Runtime::Extend(std::span<const T> left, std::span<const T> right) {
  constexpr size_t kMinBytesForSpare = 256;
  if (left.empty()) return right;
  if (right.empty()) return left;
  const size_t size = left.size() + right.size();
  const auto found = spare_.find(left.data() + left.size());
  T* end;
  size_t room;
  if (found != spare_.end() && found->second.count >= right.size()) {
    end = static_cast<T*>(found->second.begin);
    room = found->second.count - right.size();
    spare_.erase(found);
  } else {
    room = size * sizeof(T) < kMinBytesForSpare ? 0 : size / 2;
    end = std::uninitialized_copy(left.begin(), left.end(), Allocate<T>(size + room));
  }
  end = std::uninitialized_copy(right.begin(), right.end(), end);
  if (room > 0) spare_[end] = {end, room};
  return {end - size, size};
}

String Runtime::NewString(std::string_view text, Source source) {
  CheckTextSize(text.size());
  char* copy = Allocate<char>(text.size());
  std::uninitialized_copy(text.begin(), text.end(), copy);
  Mark({copy, text.size()}, source);
  return {{copy, text.size()}};
}

String Runtime::NewString(const SourcedText& text) {
  const String copy = NewString(text.text(), Source::kTemplate);
  for (const auto& [begin, end, source] : text.spans())
    Mark(copy.text.substr(begin, end - begin), source);
  return copy;
}

Sequence Runtime::NewSequence(Items items, Sequence::Kind kind) {
  CheckNumItems(items.size());
  Value* copy = Allocate<Value>(items.size());
  std::uninitialized_copy(items.begin(), items.end(), copy);
  return {copy, items.size(), kind};
}

const Dict* Runtime::NewDict(Dict dict) {
  ChargeEntries(dict);
  return New(std::move(dict));
}

Namespace* Runtime::NewNamespace(Dict attributes) {
  ChargeEntries(attributes);
  return New(Namespace{std::move(attributes)});
}

Iterator* Runtime::NewIterator(Items items) { return New(Iterator{ItemsOf(NewSequence(items))}); }

std::string_view Runtime::Concat(std::string_view left, std::string_view right) {
  CheckTextSize(left.size() + right.size());
  if (left.empty() || right.empty()) return left.empty() ? right : left;
  const std::span<const char> joined = Extend<char>(left, right);
  if (joined.data() != left.data()) CopySources(left, joined.data());
  CopySources(right, joined.data() + left.size());
  return {joined.data(), joined.size()};
}

Items Runtime::Concat(Items left, Items right) {
  CheckNumItems(left.size() + right.size());
  return Extend(left, right);
}

SourceMap::Run Runtime::TakeRun(std::string_view& text) {
  const SourceMap::Run run = sources_.FirstRun(text);
  text.remove_prefix(run.text.size());
  if (!text.empty()) Spend(1);
  return run;
}

Source Runtime::SourceOf(std::string_view text) {
  Source source = Source::kTemplate;
  while (!text.empty()) source = std::max(source, TakeRun(text).source);
  return source;
}

void Runtime::Append(SourcedText& out, std::string_view text) {
  while (!text.empty()) {
    const SourceMap::Run run = TakeRun(text);
    Append(out, run.text, run.source);
  }
}

void Runtime::Append(SourcedText& out, std::string_view text, Source source) {
  CheckTextSize(out.text().size() + text.size());
  const size_t num_spans = out.spans().size();
  out.Append(text, source);
  Charge(text.size() + (out.spans().size() - num_spans) * sizeof(SourcedText::Span));
}

void Runtime::Append(std::vector<Value>& out, const Value& item) {
  CheckNumItems(out.size() + 1);
  Spend(1);
  out.push_back(item);
}

void Runtime::Spend(size_t num_steps) {
  if (num_steps > limits_.max_steps - num_steps_) {
    Fail("rendering takes more than ", limits_.max_steps, " steps; send a shorter conversation");
  }
  num_steps_ += num_steps;
}

void Runtime::Mark(std::string_view text, Source source) {
  if (source != Source::kTemplate) Charge(kOverheadBytes);
  sources_.Mark(text, source);
}

void Runtime::CopySources(std::string_view from, const char* to) {
  while (!from.empty()) {
    const SourceMap::Run run = TakeRun(from);
    Mark({to, run.text.size()}, run.source);
    to += run.text.size();
  }
}

void Runtime::Charge(size_t size_bytes) {
  memory_bytes_ += size_bytes;
  if (memory_bytes_ > limits_.max_memory_bytes) {
    Fail("rendering needs more than ", FormatBytes(limits_.max_memory_bytes),
         " of memory; send a shorter conversation");
  }
}

void Runtime::ChargeEntries(const Dict& dict) {
  Charge(dict.size() * (sizeof(Dict::Entry) + kOverheadBytes));
}

void Runtime::CheckTextSize(size_t size_bytes) const {
  if (size_bytes > limits_.max_text_bytes) {
    Fail("the text grows past ", FormatBytes(limits_.max_text_bytes),
         "; send a shorter conversation");
  }
}

void Runtime::CheckNumItems(size_t num_items) const {
  if (num_items > limits_.max_items) Fail("a list grows past ", limits_.max_items, " items");
}

Runtime::Level::Level(Runtime& runtime) : runtime_(runtime) {
  runtime.Spend(1);
  if (runtime.depth_ >= runtime.limits_.max_depth) {
    Fail("macro calls or values nest more than ", runtime.limits_.max_depth, " levels deep");
  }
  ++runtime.depth_;
}

}  // namespace kvrelay::jinja
