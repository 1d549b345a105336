// The values that a template computes with, modelled on Python's.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <variant>
#include <vector>

namespace kvrelay::jinja {

class Dict;
class Loop;
struct Builtin;
struct Iterator;
struct Macro;
struct Namespace;
struct Value;

// What a missing name or item gives: empty, false and iterable, but an error to compute with.
struct Undefined {
  std::string_view name;
};

struct None {
  // For the content of a message that has none: a prompt should not hold the word "None".
  bool prints_as_nothing = false;
};

struct String {
  std::string_view text;  // valid UTF-8
  bool markup = false;    // Set by `safe`. Text that is added to it with + gets HTML-escaped.
};

struct Sequence {
  enum Kind { kList, kTuple, kRange, kDictView };
  const Value* data = nullptr;
  size_t size = 0;
  Kind kind = kList;
};

// `self.name`, not yet called.
struct Method {
  const Value* self;
  std::string_view name;
};

// A view that is cheap to copy and owns nothing: it points into a Runtime, the parsed template or
// the caller's strings. Only namespaces, iterators and loops ever change.
struct Value : std::variant<Undefined, None, bool, int64_t, double, String, Sequence, const Dict*,
                            Namespace*, Iterator*, Loop*, const Macro*, const Builtin*, Method> {
  using variant::variant;

  template <typename T>
  bool Is() const {
    return std::holds_alternative<T>(*this);
  }
  // Returns the value as a T, or nullptr if it is not one.
  template <typename T>
  const T* If() const {
    return std::get_if<T>(this);
  }
  // Like If(), for the kinds that are held by pointer.
  template <typename T>
  T* Object() const {
    return Is<T*>() ? std::get<T*>(*this) : nullptr;
  }
};

using Items = std::span<const Value>;

inline Items ItemsOf(const Sequence& sequence) { return {sequence.data, sequence.size}; }

// A mapping that keeps its keys in order of insertion. Keys are strings, numbers, None or
// Undefined.
class Dict {
 public:
  struct Entry {
    Value key;
    Value value;
  };

  // The result is valid until the next Set().
  const Value* Find(const Value& key) const;
  const Value* Find(std::string_view key) const { return Find(String{key}); }
  void Set(const Value& key, const Value& value);
  void Set(std::string_view key, const Value& value) { Set(String{key}, value); }

  const std::vector<Entry>& entries() const { return entries_; }
  size_t size() const { return entries_.size(); }

 private:
  size_t Position(const Value& key) const;  // Returns size() if the key is absent.

  std::vector<Entry> entries_;
  // The position of each string key past the first few entries.
  std::unordered_map<std::string_view, size_t> index_;
};

struct Namespace {
  Dict attributes;
};

// The result of select, map and similar filters. It is always true, has no length, and is exhausted
// by reading it.
struct Iterator {
  Items rest;
};

// Python's name for the type, for errors.
std::string_view TypeName(const Value& value);

bool IsTrue(const Value& value);

// As in Python, a boolean is an integer, and an integer is a number.
std::optional<int64_t> AsInteger(const Value& value);
std::optional<double> AsNumber(const Value& value);

// These fail if the value is of another type.
int64_t ExpectInteger(const Value& value);
std::string_view ExpectString(const Value& value);
const Dict& ExpectDict(const Value& value);
void ExpectDefined(const Value& value);
[[noreturn]] void FailExpected(std::string_view wanted, const Value& found);

}  // namespace kvrelay::jinja
