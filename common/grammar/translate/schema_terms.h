// Reading a JSON schema as lists of terms that must all hold.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/base/json.h"

namespace kvrelay {

// A value in a schema document, and its place as a JSON pointer.
struct SchemaTerm {
  const OrderedJson* json;
  std::string path;

  std::optional<SchemaTerm> Find(const std::string& key) const;
  SchemaTerm At(size_t index) const;
  // The error for a keyword that is at this place.
  absl::Status Refuse(std::string_view why) const;
};
using SchemaTerms = std::vector<SchemaTerm>;

// JSON's types, as bits of a set. A number is an integer or a fraction.
enum JsonTypeBit {
  kJsonNull = 1,
  kJsonBoolean = 2,
  kJsonInteger = 4,
  kJsonFraction = 8,
  kJsonString = 16,
  kJsonArray = 32,
  kJsonObject = 64,
  kEveryJsonType = 127,
};
int JsonTypeOf(const OrderedJson& value);

// Schemas that one value must all meet, with $ref and allOf followed.
struct Conjunction {
  SchemaTerms schemas;  // Objects with a keyword that constrains, or `false`.
  SchemaTerms unions;   // The lists of anyOf and oneOf from which no schema is chosen yet.

  // Adds `term`, which is in the document `root`. Refuses keywords that are never enforced and
  // keywords with a value of the wrong type.
  absl::Status Add(const SchemaTerm& term, const SchemaTerm& root);

  // The values that the schemas give to `keyword`.
  SchemaTerms All(const std::string& keyword) const;
  // The tightest of the bounds on a count. Without any, they are 0 and -1.
  int64_t AtLeast(const std::string& keyword) const;
  int64_t AtMost(const std::string& keyword) const;

  int Types() const;
  // The values that enum, const and type leave, if there is an enum or a const.
  std::optional<std::vector<OrderedJson>> Values() const;
  std::set<std::string> Required() const;
  // The schemas for the value of a property, and for an array's item.
  SchemaTerms OfProperty(const std::string& name) const;
  SchemaTerms OfItem(size_t index) const;
};

// The keywords that constrain values of the given types, apart from type, enum and const.
std::vector<std::string> KeywordsFor(int types);

// Whether it can be shown that no value meets both, by their types, their listed values or a
// property that both require.
bool AreDisjoint(const Conjunction& a, const Conjunction& b, const SchemaTerm& root, int depth = 0);

}  // namespace kvrelay
