// The methods of strings, lists, dicts and `loop`. GetAttribute() knows which type has which.

#include <algorithm>

#include "common/text/template/access.h"
#include "common/text/template/builtins.h"
#include "common/text/template/error.h"
#include "common/text/template/loop.h"
#include "common/text/template/operators.h"
#include "common/text/template/strings.h"
#include "common/text/template/unicode.h"

namespace kvrelay::jinja {
namespace {

String Self(const Call& call) {
  if (const String* string = call.self.If<String>()) return *string;
  FailExpected("a string", call.self);
}

// For the methods in which markup would escape its arguments.
std::string_view PlainSelf(const Call& call) {
  if (Self(call).markup) Unsupported(0, "'", call.builtin.name, "' of a string marked safe");
  return Self(call).text;
}

template <Ends kEnds>
Value StripMethod(const Call& call) {
  return Strip(call.runtime, Self(call), call.Get(0), kEnds);
}

template <std::string (*kMapping)(std::string_view)>
Value CaseMethod(const Call& call) {
  return ChangeCase(call.runtime, Self(call), kMapping);
}

bool HasAffix(const Call& call, const Value& affix, Ends end) {
  const std::string_view part = ExpectString(affix);
  call.runtime.Scan(part.size());
  return end == Ends::kLeft ? Self(call).text.starts_with(part) : Self(call).text.ends_with(part);
}

template <Ends kEnd>
Value HasAnyAffix(const Call& call) {
  const Value affixes = call.Get(0);
  const Sequence* tuple = affixes.If<Sequence>();
  if (!tuple || tuple->kind != Sequence::kTuple) return HasAffix(call, affixes, kEnd);
  for (const Value& affix : ItemsOf(*tuple)) {
    if (HasAffix(call, affix, kEnd)) return true;
  }
  return false;
}

template <Ends kEnd>
Value RemoveAffix(const Call& call) {
  String string = Self(call);
  const size_t size = HasAffix(call, call.Get(0), kEnd) ? ExpectString(call.Get(0)).size() : 0;
  string.text = string.text.substr(kEnd == Ends::kLeft ? size : 0, string.text.size() - size);
  return string;
}

Value Find(const Call& call) {
  const std::string_view text = Self(call).text;
  const size_t offset = FindText(call.runtime, text, ExpectString(call.Get(0)));
  return offset == text.npos ? -1 : static_cast<int64_t>(CountCharacters(text.substr(0, offset)));
}

Value SplitMethod(const Call& call) {
  return call.runtime.NewSequence(
      Split(call.runtime, Self(call), call.Get(0), ExpectInteger(call.Get(1, -1))));
}

Value SplitLinesMethod(const Call& call) {
  return call.runtime.NewSequence(SplitLines(call.runtime, Self(call), IsTrue(call.Get(0))));
}

Value ReplaceMethod(const Call& call) {
  return Replace(call.runtime, PlainSelf(call), ExpectString(call.Get(0)),
                 ExpectString(call.Get(1)), ExpectInteger(call.Get(2, -1)));
}

Value JoinMethod(const Call& call) {
  return Join(call.runtime, PlainSelf(call), Iterate(call.runtime, call.Get(0)));
}

Value Count(const Call& call) {
  Runtime& runtime = call.runtime;
  const Value wanted = call.Get(0);
  if (const String* string = call.self.If<String>()) {
    if (ExpectString(wanted).empty()) return Length(runtime, *string) + 1;
    return std::ssize(Split(runtime, *string, wanted, -1)) - 1;
  }
  return std::ranges::count_if(Iterate(runtime, call.self),
                               [&](const Value& item) { return Equal(runtime, item, wanted); });
}

// The position of the argument in a string or a sequence, or -1.
int64_t PositionIn(const Call& call, const Value& whole) {
  if (whole.Is<String>())
    return ExpectInteger(Find({call.runtime, whole, call.arguments, call.builtin}));
  const Items items = Iterate(call.runtime, whole);
  const auto found = std::ranges::find_if(
      items, [&](const Value& item) { return Equal(call.runtime, item, call.Get(0)); });
  return found == items.end() ? -1 : found - items.begin();
}

Value Index(const Call& call) {
  Runtime& runtime = call.runtime;
  const Value start = call.Get(1, 0);
  const int64_t position = PositionIn(call, Slice(runtime, call.self, start, call.Get(2), None{}));
  if (position < 0) Fail("'index' does not find its argument in the ", TypeName(call.self));
  return Length(runtime, Slice(runtime, call.self, 0, start, None{})) + position;
}

Value Copy(const Call& call) {
  if (const Dict* dict = call.self.Object<const Dict>()) return call.runtime.NewDict(*dict);
  return call.self;
}

Value FromKeys(const Call& call) {
  Dict dict;
  for (const Value& key : Iterate(call.runtime, call.Get(0))) {
    call.runtime.Spend(1);
    SetKey(call.runtime, dict, key, call.Get(1));
  }
  return call.runtime.NewDict(std::move(dict));
}

Value Get(const Call& call) {
  const Value* found = FindKey(call.runtime, ExpectDict(call.self), call.Get(0));
  return found ? *found : call.Get(1);
}

template <Value Dict::Entry::*kPart>
Value DictColumn(const Call& call) {
  std::vector<Value> items;
  for (const Dict::Entry& entry : ExpectDict(call.self).entries()) {
    call.runtime.Append(items, entry.*kPart);
  }
  return call.runtime.NewSequence(items, Sequence::kDictView);
}

Value DictItems(const Call& call) {
  return call.runtime.NewSequence(Pairs(call.runtime, ExpectDict(call.self)), Sequence::kDictView);
}

Value Cycle(const Call& call) {
  const std::vector<Value>& choices = call.arguments.positional;
  if (choices.empty()) Fail("'cycle' needs something to cycle through");
  return choices[ExpectInteger(call.self.Object<Loop>()->Attribute("index0")) % choices.size()];
}

constexpr Builtin kMethods[] = {
    {"strip", "chars?", StripMethod<Ends::kBoth>},
    {"lstrip", "chars?", StripMethod<Ends::kLeft>},
    {"rstrip", "chars?", StripMethod<Ends::kRight>},
    {"startswith", "prefix", HasAnyAffix<Ends::kLeft>},
    {"endswith", "suffix", HasAnyAffix<Ends::kRight>},
    {"removeprefix", "prefix", RemoveAffix<Ends::kLeft>},
    {"removesuffix", "suffix", RemoveAffix<Ends::kRight>},
    {"upper", "", CaseMethod<Upper>},
    {"lower", "", CaseMethod<Lower>},
    {"capitalize", "", CaseMethod<Capitalize>},
    {"title", "", CaseMethod<Title>},
    {"find", "sub", Find},
    {"split", "sep? maxsplit?", SplitMethod},
    {"splitlines", "keepends?", SplitLinesMethod},
    {"replace", "old new count?", ReplaceMethod},
    {"join", "iterable", JoinMethod},
    {"count", "value", Count},
    {"index", "value start? stop?", Index},
    {"copy", "", Copy},
    {"fromkeys", "iterable value?", FromKeys},
    {"get", "key default?", Get},
    {"items", "", DictItems},
    {"keys", "", DictColumn<&Dict::Entry::key>},
    {"values", "", DictColumn<&Dict::Entry::value>},
    {"cycle", "*", Cycle},
};

}  // namespace

std::span<const Builtin> Methods() { return kMethods; }

}  // namespace kvrelay::jinja
