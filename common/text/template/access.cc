#include "common/text/template/access.h"

#include <algorithm>
#include <utility>

#include "common/text/template/builtins.h"
#include "common/text/template/error.h"
#include "common/text/template/loop.h"
#include "common/text/template/unicode.h"

namespace kvrelay::jinja {
namespace {

// Python's methods that change nothing. They hide items of the same name, so `schema.items` is a
// method whether or not it can be called here.
constexpr std::string_view kStringMethods[] = {
    "capitalize",   "casefold",    "center",    "count",      "encode",       "endswith",
    "expandtabs",   "find",        "format",    "format_map", "index",        "isalnum",
    "isalpha",      "isascii",     "isdecimal", "isdigit",    "isidentifier", "islower",
    "isnumeric",    "isprintable", "isspace",   "istitle",    "isupper",      "join",
    "ljust",        "lower",       "lstrip",    "maketrans",  "partition",    "removeprefix",
    "removesuffix", "replace",     "rfind",     "rindex",     "rjust",        "rpartition",
    "rsplit",       "rstrip",      "split",     "splitlines", "startswith",   "strip",
    "swapcase",     "title",       "translate", "upper",      "zfill"};
constexpr std::string_view kSequenceMethods[] = {"count", "index"};
constexpr std::string_view kDictMethods[] = {"copy", "fromkeys", "get", "items", "keys", "values"};
// transformers' sandbox makes these Undefined.
constexpr std::string_view kListMutators[] = {"append", "clear",  "extend",  "insert",
                                              "pop",    "remove", "reverse", "sort"};
constexpr std::string_view kDictMutators[] = {"clear", "pop", "popitem", "setdefault", "update"};

bool IsAmong(std::string_view name, std::span<const std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool HasMethod(const Value& value, std::string_view name) {
  if (value.Is<String>()) return IsAmong(name, kStringMethods);
  if (const Sequence* sequence = value.If<Sequence>()) {
    if (name == "copy") return sequence->kind == Sequence::kList;
    return sequence->kind != Sequence::kDictView && IsAmong(name, kSequenceMethods);
  }
  if (const Builtin* function = value.Object<const Builtin>()) {
    return function->name == "dict" && name == "fromkeys";
  }
  if (value.Is<const Dict*>()) return IsAmong(name, kDictMethods);
  return value.Is<Loop*>() && name == "cycle";
}

// Strings are hashed; other keys are compared with each entry.
size_t SearchCost(const Dict& dict, const Value& key) {
  return key.Is<String>() ? ExpectString(key).size() / 32 : dict.size() / 4;
}

// Walks from the end that the index counts from, so that text[-1] is cheap.
Value CharAt(Runtime& runtime, const String& string, int64_t index) {
  std::string_view text = string.text;
  for (; index > 0 && !text.empty(); --index) text.remove_prefix(FirstCharacter(text).size());
  for (; index < -1 && !text.empty(); ++index) text.remove_suffix(LastCharacter(text).size());
  runtime.Scan(string.text.size() - text.size());
  if (text.empty()) return Undefined{};
  return String{index < 0 ? LastCharacter(text) : FirstCharacter(text), string.markup};
}

const Sequence* IfIndexable(const Value& value) {
  const Sequence* sequence = value.If<Sequence>();
  return sequence && sequence->kind != Sequence::kDictView ? sequence : nullptr;
}

// The byte at which a slice bound falls.
size_t ByteOffset(Runtime& runtime, const String& string, int64_t index) {
  const Value c = CharAt(runtime, string, index);
  if (c.Is<Undefined>()) return index < 0 ? 0 : string.text.size();
  return ExpectString(c).data() - string.text.data();
}

Sequence SliceSequence(Runtime& runtime, const Sequence& sequence, const Value& start,
                       const Value& stop, int64_t step) {
  const int64_t size = sequence.size;
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto resolve = [&](const Value& bound, int64_t absent) {
    if (bound.Is<None>()) return absent;
    const int64_t index = ExpectInteger(bound);
    return std::clamp(index < 0 ? index + size : index, low, high);
  };
  const int64_t begin = resolve(start, step > 0 ? low : high);
  const int64_t end = resolve(stop, step > 0 ? high : low);
  if (step == 1) {
    return {sequence.data + begin, static_cast<size_t>(std::max(end, begin) - begin),
            sequence.kind};
  }
  step = std::clamp(step, -size - 1, size + 1);  // so that adding it cannot overflow
  std::vector<Value> items;
  for (int64_t i = begin; step > 0 ? i < end : i > end; i += step) {
    runtime.Append(items, sequence.data[i]);
  }
  return runtime.NewSequence(items, sequence.kind);
}

String SliceString(Runtime& runtime, const String& string, const Value& start, const Value& stop,
                   int64_t step) {
  if (step == 1) {
    const size_t begin = start.Is<None>() ? 0 : ByteOffset(runtime, string, ExpectInteger(start));
    const size_t end =
        stop.Is<None>() ? string.text.size() : ByteOffset(runtime, string, ExpectInteger(stop));
    return {string.text.substr(begin, std::max(end, begin) - begin), string.markup};
  }
  const Items all = Iterate(runtime, string);
  SourcedText out;
  for (const Value& c :
       ItemsOf(SliceSequence(runtime, {all.data(), all.size()}, start, stop, step))) {
    runtime.Append(out, ExpectString(c));
  }
  return {runtime.NewString(out).text, string.markup};
}

}  // namespace

Value GetAttribute(Runtime& runtime, const Value& value, std::string_view name) {
  ExpectDefined(value);
  if (HasMethod(value, name)) return Method{runtime.NewSequence({&value, 1}).data, name};
  if (Loop* loop = value.Object<Loop>()) return loop->Attribute(name);
  const Value* found = nullptr;
  if (const Namespace* space = value.Object<Namespace>()) {
    found = FindKey(runtime, space->attributes, String{name});
  } else if (value.Is<const Dict*>() && !IsAmong(name, kDictMutators)) {
    found = FindKey(runtime, ExpectDict(value), String{name});
  }
  return found ? *found : Undefined{name};
}

bool IsMutator(std::string_view name) {
  return IsAmong(name, kListMutators) || IsAmong(name, kDictMutators);
}

Value GetItem(Runtime& runtime, const Value& value, const Value& key) {
  ExpectDefined(value);
  if (const Dict* dict = value.Object<const Dict>()) {
    if (const Value* found = FindKey(runtime, *dict, key)) return *found;
  } else if (const auto index = AsInteger(key)) {
    if (const String* string = value.If<String>()) return CharAt(runtime, *string, *index);
    if (const Sequence* sequence = IfIndexable(value)) {
      const int64_t size = sequence->size;
      if (*index >= -size && *index < size) return sequence->data[*index + (*index < 0 ? size : 0)];
    }
  }
  return key.Is<String>() ? GetAttribute(runtime, value, ExpectString(key)) : Undefined{};
}

void SetKey(Runtime& runtime, Dict& dict, const Value& key, const Value& value) {
  runtime.Spend(SearchCost(dict, key));
  dict.Set(key, value);
}

const Value* FindKey(Runtime& runtime, const Dict& dict, const Value& key) {
  runtime.Spend(SearchCost(dict, key));
  return dict.Find(key);
}

Value Slice(Runtime& runtime, const Value& value, const Value& start, const Value& stop,
            const Value& step) {
  const int64_t stride = step.Is<None>() ? 1 : ExpectInteger(step);
  if (stride == 0) Fail("the step of a slice cannot be zero");
  if (const String* string = value.If<String>()) {
    return SliceString(runtime, *string, start, stop, stride);
  }
  const Sequence* sequence = IfIndexable(value);
  if (!sequence) FailExpected("a list or string to slice", value);
  return SliceSequence(runtime, *sequence, start, stop, stride);
}

int64_t Length(Runtime& runtime, const Value& value) {
  if (const String* string = value.If<String>()) {
    runtime.Scan(string->text.size());
    return CountCharacters(string->text);
  }
  if (const Sequence* sequence = value.If<Sequence>()) return sequence->size;
  if (const Dict* dict = value.Object<const Dict>()) return dict->size();
  if (value.Is<Undefined>()) return 0;
  FailExpected("a value with a length", value);
}

bool IsIterable(const Value& value) {
  return value.Is<String>() || value.Is<Sequence>() || value.Is<const Dict*>() ||
         value.Is<Iterator*>() || value.Is<Undefined>();
}

Items Iterate(Runtime& runtime, const Value& value) {
  if (!IsIterable(value)) FailExpected("something to iterate over", value);
  if (const Sequence* sequence = value.If<Sequence>()) return ItemsOf(*sequence);
  if (Iterator* iterator = value.Object<Iterator>()) return std::exchange(iterator->rest, {});
  std::vector<Value> items;
  if (const Dict* dict = value.Object<const Dict>()) {
    for (const Dict::Entry& entry : dict->entries()) runtime.Append(items, entry.key);
  } else if (const String* string = value.If<String>()) {
    for (auto text = string->text; !text.empty(); text.remove_prefix(FirstCharacter(text).size())) {
      runtime.Append(items, String{FirstCharacter(text)});
    }
  }
  return ItemsOf(runtime.NewSequence(items));
}

void PutBack(const Value& value, Items unread) {
  if (Iterator* iterator = value.Object<Iterator>()) iterator->rest = unread;
}

std::vector<Value> Pairs(Runtime& runtime, const Dict& dict) {
  std::vector<Value> pairs;
  for (const auto& [key, value] : dict.entries()) {
    const Value pair[] = {key, value};
    runtime.Append(pairs, runtime.NewSequence(pair, Sequence::kTuple));
  }
  return pairs;
}

}  // namespace kvrelay::jinja
