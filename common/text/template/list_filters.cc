// The filters of lists, dicts and whatever else can be iterated over.

#include <absl/strings/numbers.h>

#include <algorithm>

#include "common/text/template/access.h"
#include "common/text/template/builtins.h"
#include "common/text/template/error.h"
#include "common/text/template/format.h"
#include "common/text/template/operators.h"
#include "common/text/template/strings.h"
#include "common/text/template/unicode.h"

namespace kvrelay::jinja {
namespace {

Items InputItems(const Call& call) { return Iterate(call.runtime, call.self); }

// map, select and reject take anything false, even None, for an empty list.
Items LenientItems(const Call& call) { return IsTrue(call.self) ? InputItems(call) : Items(); }

// Follows a `path` such as "function.name", "rows.0" or 1. None is the item itself.
Value Follow(Runtime& runtime, Value item, const Value& path, const Value& fallback = None{}) {
  if (path.Is<None>()) return item;
  const std::vector<Value> keys =
      path.Is<String>() ? Split(runtime, *path.If<String>(), String{"."}, -1) : std::vector{path};
  for (Value key : keys) {
    const String* name = key.If<String>();
    if (int64_t index; name && name->text.find_first_not_of("0123456789") == name->text.npos &&
                       absl::SimpleAtoi(Cat(name->text), &index)) {
      key = index;
    }
    item = GetItem(runtime, item, key);
    if (item.Is<Undefined>() && !fallback.Is<None>()) item = fallback;
  }
  return item;
}

// What an item is compared by.
Value SortKey(Runtime& runtime, const Value& item, const Value& path, const Value& case_sensitive) {
  const Value key = Follow(runtime, item, path);
  if (!key.Is<String>() || IsTrue(case_sensitive)) return key;
  return ChangeCase(runtime, *key.If<String>(), Lower);
}

// The builtin that argument number `position` names, with the arguments that follow it.
struct Delegate {
  Delegate(const Call& call, BuiltinKind kind, size_t position)
      : builtin(ExpectBuiltin(kind, ExpectString(call.Get(position)))), arguments(call.arguments) {
    auto& positional = arguments.positional;
    positional.erase(positional.begin(), positional.begin() + position + 1);
  }

  const Builtin& builtin;
  Arguments arguments;
};

template <bool kKeepIf, bool kByAttribute>
Value Select(const Call& call) {
  const size_t num_arguments = call.arguments.positional.size();
  if (kByAttribute && num_arguments == 0) Fail("'", call.builtin.name, "' needs an attribute");
  const size_t test_position = kByAttribute ? 1 : 0;
  const Items items = LenientItems(call);
  std::optional<Delegate> test;
  if (num_arguments > test_position && !items.empty())
    test.emplace(call, BuiltinKind::kTest, test_position);
  std::vector<Value> kept;
  for (const Value& item : items) {
    call.runtime.Spend(1);
    Value verdict = kByAttribute ? Follow(call.runtime, item, call.Get(0)) : item;
    if (test) verdict = Invoke(call.runtime, test->builtin, verdict, test->arguments);
    if (IsTrue(verdict) == kKeepIf) kept.push_back(item);
  }
  return call.runtime.NewIterator(kept);
}

Value Map(const Call& call) {
  Runtime& runtime = call.runtime;
  std::vector<Value> results;
  if (!call.arguments.positional.empty()) {
    const Items items = LenientItems(call);
    if (items.empty()) return runtime.NewIterator({});
    const Delegate filter(call, BuiltinKind::kFilter, 0);
    for (const Value& item : items) {
      runtime.Append(results, Invoke(runtime, filter.builtin, item, filter.arguments));
    }
    return runtime.NewIterator(results);
  }
  const Value* path = call.arguments.keywords.Find("attribute");
  const Value* fallback = call.arguments.keywords.Find("default");
  if (!path || call.arguments.keywords.size() != (fallback ? 2 : 1)) {
    Fail("'map' takes the name of a filter, or (attribute default?)");
  }
  for (const Value& item : LenientItems(call)) {
    runtime.Append(results, Follow(runtime, item, *path, fallback ? *fallback : None{}));
  }
  return runtime.NewIterator(results);
}

Value JoinFilter(const Call& call) {
  Runtime& runtime = call.runtime;
  std::vector<Value> parts;
  for (const Value& item : InputItems(call)) {
    runtime.Append(parts, ToString(runtime, Follow(runtime, item, call.Get(1))));
  }
  return Join(runtime, ToString(runtime, call.Get(0, String{})).text, parts);
}

Value First(const Call& call) {
  if (call.self.Is<String>()) return GetItem(call.runtime, String{ExpectString(call.self)}, 0);
  const Items items = InputItems(call);
  if (items.empty()) return Undefined{};
  PutBack(call.self, items.subspan(1));
  return items.front();
}

Value Last(const Call& call) {
  if (call.self.Is<String>()) return GetItem(call.runtime, call.self, -1);
  if (call.self.Is<Iterator*>()) Fail("a generator has no last item; apply 'list' first");
  const Items items = InputItems(call);
  return items.empty() ? Undefined{} : items.back();
}

Value Reverse(const Call& call) {
  if (call.self.Is<String>()) return Slice(call.runtime, call.self, None{}, None{}, -1);
  const Items items = InputItems(call);
  const std::vector<Value> reversed(items.rbegin(), items.rend());
  if (call.self.Is<Iterator*>()) return call.runtime.NewSequence(reversed);
  return call.runtime.NewIterator(reversed);
}

// Sorts the values of `keyed` by their keys, keeping the order of equals.
Value Sorted(Runtime& runtime, std::vector<Dict::Entry> keyed, bool descending) {
  std::stable_sort(keyed.begin(), keyed.end(), [&](const Dict::Entry& a, const Dict::Entry& b) {
    return Holds(runtime, a.key, descending ? ">" : "<", b.key);
  });
  std::vector<Value> items;
  for (const Dict::Entry& entry : keyed) runtime.Append(items, entry.value);
  return runtime.NewSequence(items);
}

Value Sort(const Call& call) {
  Runtime& runtime = call.runtime;
  std::vector<Value> paths = {call.Get(2)};
  if (paths[0].Is<String>()) paths = Split(runtime, *paths[0].If<String>(), String{","}, -1);
  std::vector<Dict::Entry> keyed;
  for (const Value& item : InputItems(call)) {
    std::vector<Value> key;
    for (const Value& path : paths) runtime.Append(key, SortKey(runtime, item, path, call.Get(1)));
    keyed.push_back({runtime.NewSequence(key), item});
  }
  return Sorted(runtime, std::move(keyed), IsTrue(call.Get(0)));
}

Value DictSort(const Call& call) {
  const std::string_view by = ExpectString(call.Get(1, String{"key"}));
  if (by != "key" && by != "value") Fail("'dictsort' sorts by 'key' or 'value', not '", by, "'");
  std::vector<Dict::Entry> keyed;
  for (const Value& pair : Pairs(call.runtime, ExpectDict(call.self))) {
    keyed.push_back({SortKey(call.runtime, pair, by == "key" ? 0 : 1, call.Get(0)), pair});
  }
  return Sorted(call.runtime, std::move(keyed), IsTrue(call.Get(2)));
}

Value Unique(const Call& call) {
  Dict seen;
  std::vector<Value> kept;
  for (const Value& item : InputItems(call)) {
    call.runtime.Spend(1);
    const Value key = SortKey(call.runtime, item, call.Get(1), call.Get(0));
    if (FindKey(call.runtime, seen, key)) continue;
    seen.Set(key, None{});
    kept.push_back(item);
  }
  return call.runtime.NewIterator(kept);
}

Value Extreme(const Call& call, std::string_view beats) {
  std::optional<Dict::Entry> best;
  for (const Value& item : InputItems(call)) {
    const Value key = SortKey(call.runtime, item, call.Get(1), call.Get(0));
    if (!best || Holds(call.runtime, key, beats, best->key)) best = {key, item};
  }
  return best ? best->value : Undefined{};
}

Value Sum(const Call& call) {
  Value total = call.Get(1, 0);
  for (const Value& item : InputItems(call)) {
    call.runtime.Spend(1);
    total = Compute(call.runtime, total, "+", Follow(call.runtime, item, call.Get(0)));
    // How Python rounds such a sum depends on its version.
    if (total.Is<double>()) Unsupported(0, "'sum' of floats");
  }
  return total;
}

Value ItemsFilter(const Call& call) {
  if (call.self.Is<Undefined>()) return call.runtime.NewIterator({});
  return call.runtime.NewIterator(Pairs(call.runtime, ExpectDict(call.self)));
}

Value List(const Call& call) {
  const Items items = InputItems(call);
  return Sequence{items.data(), items.size()};
}

Value LengthFilter(const Call& call) { return Length(call.runtime, call.self); }

constexpr Builtin kListFilters[] = {
    {"length", "", LengthFilter},
    {"count", "", LengthFilter},
    {"list", "", List},
    {"items", "", ItemsFilter},
    {"join", "d? attribute?", JoinFilter},
    {"first", "", First},
    {"last", "", Last},
    {"map", "*", Map},
    {"select", "*", Select<true, false>},
    {"reject", "*", Select<false, false>},
    {"selectattr", "*", Select<true, true>},
    {"rejectattr", "*", Select<false, true>},
    {"reverse", "", Reverse},
    {"sort", "reverse? case_sensitive? attribute?", Sort},
    {"dictsort", "case_sensitive? by? reverse?", DictSort},
    {"unique", "case_sensitive? attribute?", Unique},
    {"min", "case_sensitive? attribute?", [](const Call& c) { return Extreme(c, "<"); }},
    {"max", "case_sensitive? attribute?", [](const Call& c) { return Extreme(c, ">"); }},
    {"sum", "attribute? start?", Sum},
};

}  // namespace

std::span<const Builtin> ListFilters() { return kListFilters; }

}  // namespace kvrelay::jinja
