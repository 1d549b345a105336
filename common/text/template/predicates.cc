// Jinja's tests: what follows `is`, and what select and reject apply.

#include "common/text/template/access.h"
#include "common/text/template/builtins.h"
#include "common/text/template/error.h"
#include "common/text/template/operators.h"

namespace kvrelay::jinja {
namespace {

template <typename T>
Value IsA(const Call& call) {
  return call.self.Is<T>();
}

bool IsSame(const Value& a, const Value& b) {
  if (a.index() != b.index()) return false;
  if (a.Is<None>() || a.Is<bool>()) return IsTrue(a) == IsTrue(b);
  if (a.Is<const Dict*>()) return a.Object<const Dict>() == b.Object<const Dict>();
  Fail("'sameas' cannot tell two values of type ", TypeName(a), " apart; use ==");
}

// Whatever has a length and can be indexed, which in Jinja includes dicts and Undefined.
Value IsSequence(const Call& call) {
  const Value& value = call.self;
  if (const Sequence* sequence = value.If<Sequence>()) return sequence->kind != Sequence::kDictView;
  return value.Is<String>() || value.Is<const Dict*>() || value.Is<Undefined>();
}

Value IsCallable(const Call& call) {
  const Value& value = call.self;
  return value.Is<const Builtin*>() || value.Is<const Macro*>() || value.Is<Method>() ||
         value.Is<Loop*>() || value.Is<Undefined>();
}

Value HasRemainder(const Call& call, const Value& divisor, int64_t remainder) {
  return Equal(call.runtime, Compute(call.runtime, call.self, "%", divisor), remainder);
}

Value Relates(const Call& call, std::string_view op) {
  return Holds(call.runtime, call.self, op, call.Get(0));
}

Value RelatesAsNamed(const Call& call) { return Relates(call, call.builtin.name); }

constexpr Builtin kPredicates[] = {
    {"defined", "", [](const Call& c) -> Value { return !c.self.Is<Undefined>(); }},
    {"undefined", "", IsA<Undefined>},
    {"none", "", IsA<None>},
    {"string", "", IsA<String>},
    {"mapping", "", IsA<const Dict*>},
    {"boolean", "", IsA<bool>},
    {"integer", "", IsA<int64_t>},
    {"float", "", IsA<double>},
    {"number", "", [](const Call& c) -> Value { return AsNumber(c.self).has_value(); }},
    {"iterable", "", [](const Call& c) -> Value { return IsIterable(c.self); }},
    {"sequence", "", IsSequence},
    {"callable", "", IsCallable},
    {"true", "", [](const Call& c) -> Value { return IsSame(c.self, true); }},
    {"false", "", [](const Call& c) -> Value { return IsSame(c.self, false); }},
    {"sameas", "other", [](const Call& c) -> Value { return IsSame(c.self, c.Get(0)); }},
    {"odd", "", [](const Call& c) { return HasRemainder(c, 2, 1); }},
    {"even", "", [](const Call& c) { return HasRemainder(c, 2, 0); }},
    {"divisibleby", "num", [](const Call& c) { return HasRemainder(c, c.Get(0), 0); }},
    {"in", "seq", RelatesAsNamed},
    {"==", "other", RelatesAsNamed},
    {"!=", "other", RelatesAsNamed},
    {"<", "other", RelatesAsNamed},
    {"<=", "other", RelatesAsNamed},
    {">", "other", RelatesAsNamed},
    {">=", "other", RelatesAsNamed},
    {"equalto", "other", [](const Call& c) { return Relates(c, "=="); }},
    {"eq", "other", [](const Call& c) { return Relates(c, "=="); }},
    {"ne", "other", [](const Call& c) { return Relates(c, "!="); }},
    {"lessthan", "other", [](const Call& c) { return Relates(c, "<"); }},
    {"lt", "other", [](const Call& c) { return Relates(c, "<"); }},
    {"le", "other", [](const Call& c) { return Relates(c, "<="); }},
    {"greaterthan", "other", [](const Call& c) { return Relates(c, ">"); }},
    {"gt", "other", [](const Call& c) { return Relates(c, ">"); }},
    {"ge", "other", [](const Call& c) { return Relates(c, ">="); }},
};

}  // namespace

std::span<const Builtin> Predicates() { return kPredicates; }

}  // namespace kvrelay::jinja
