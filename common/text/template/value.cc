#include "common/text/template/value.h"

#include <algorithm>

#include "common/text/template/error.h"

namespace kvrelay::jinja {
namespace {

// Searching this many entries is quicker than hashing.
constexpr size_t kNumUnindexed = 16;

bool SameKey(const Value& a, const Value& b) {
  if (a.Is<String>() && b.Is<String>()) return a.If<String>()->text == b.If<String>()->text;
  if (AsInteger(a) && AsInteger(b)) return AsInteger(a) == AsInteger(b);
  if (AsNumber(a)) return AsNumber(a) == AsNumber(b);
  return (a.Is<None>() || a.Is<Undefined>()) && a.index() == b.index();
}

}  // namespace

size_t Dict::Position(const Value& key) const {
  size_t num_searched = size();
  if (const String* name = key.If<String>()) {
    if (const auto found = index_.find(name->text); found != index_.end()) return found->second;
    num_searched = std::min(num_searched, kNumUnindexed);
  }
  for (size_t i = 0; i < num_searched; ++i) {
    if (SameKey(entries_[i].key, key)) return i;
  }
  return size();
}

const Value* Dict::Find(const Value& key) const {
  const size_t position = Position(key);
  return position < size() ? &entries_[position].value : nullptr;
}

void Dict::Set(const Value& key, const Value& value) {
  const String* name = key.If<String>();
  if (!name && !AsNumber(key) && !key.Is<None>() && !key.Is<Undefined>()) {
    FailExpected("a string or number as key", key);
  }
  const size_t position = Position(key);
  if (position < size()) {
    entries_[position].value = value;
    return;
  }
  if (name && position >= kNumUnindexed) index_.emplace(name->text, position);
  entries_.push_back({key, value});
}

std::string_view TypeName(const Value& value) {
  static constexpr std::string_view kSequences[] = {"list", "tuple", "range", "dict view"};
  static constexpr std::string_view kTypes[] = {
      "Undefined", "None",      "bool",      "int",  "float", "str",      "sequence",
      "dict",      "namespace", "generator", "loop", "macro", "function", "method"};
  static_assert(std::size(kTypes) == std::variant_size_v<Value::variant>);
  const Sequence* sequence = value.If<Sequence>();
  return sequence ? kSequences[sequence->kind] : kTypes[value.index()];
}

bool IsTrue(const Value& value) {
  if (const auto number = AsNumber(value)) return *number != 0;
  if (const String* string = value.If<String>()) return !string->text.empty();
  if (const Sequence* sequence = value.If<Sequence>()) return sequence->size != 0;
  if (const Dict* dict = value.Object<const Dict>()) return dict->size() != 0;
  return !value.Is<Undefined>() && !value.Is<None>();
}

std::optional<int64_t> AsInteger(const Value& value) {
  if (const bool* flag = value.If<bool>()) return *flag;
  if (const int64_t* integer = value.If<int64_t>()) return *integer;
  return std::nullopt;
}

std::optional<double> AsNumber(const Value& value) {
  if (const double* number = value.If<double>()) return *number;
  if (const auto integer = AsInteger(value)) return static_cast<double>(*integer);
  return std::nullopt;
}

int64_t ExpectInteger(const Value& value) {
  if (const auto integer = AsInteger(value)) return *integer;
  FailExpected("an integer", value);
}

std::string_view ExpectString(const Value& value) {
  if (const String* string = value.If<String>()) return string->text;
  FailExpected("a string", value);
}

const Dict& ExpectDict(const Value& value) {
  if (const Dict* dict = value.Object<const Dict>()) return *dict;
  FailExpected("a dict", value);
}

void ExpectDefined(const Value& value) {
  const Undefined* undefined = value.If<Undefined>();
  if (!undefined) return;
  if (undefined->name.empty()) Fail("an item that does not exist was used");
  Fail("'", undefined->name, "' is undefined");
}

void FailExpected(std::string_view wanted, const Value& found) {
  ExpectDefined(found);
  Fail("expected ", wanted, ", found ", TypeName(found));
}

}  // namespace kvrelay::jinja
