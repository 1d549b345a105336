#include "common/text/template/operators.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/text/template/access.h"
#include "common/text/template/error.h"
#include "common/text/template/format.h"

namespace kvrelay::jinja {
namespace {

[[noreturn]] void FailOperands(const Value& a, std::string_view op, const Value& b) {
  ExpectDefined(a);
  ExpectDefined(b);
  Fail("cannot apply ", op, " to ", TypeName(a), " and ", TypeName(b));
}

// A long double holds every 64-bit integer exactly.
long double Widen(const Value& number) {
  if (const auto integer = AsInteger(number)) return *integer;
  return *number.If<double>();
}

bool AreLikeSequences(const Value& a, const Value& b) {
  return IsListOrTuple(a) && IsListOrTuple(b) && a.If<Sequence>()->kind == b.If<Sequence>()->kind;
}

size_t CountEqualPrefix(Runtime& runtime, Items a, Items b) {
  size_t i = 0;
  while (i < a.size() && i < b.size() && Equal(runtime, a[i], b[i])) ++i;
  return i;
}

bool EqualSequences(Runtime& runtime, const Sequence& a, const Sequence& b) {
  if (a.kind != b.kind || a.size != b.size) return false;
  if (a.kind == Sequence::kDictView) Fail("dict views cannot be compared; apply 'list' first");
  return CountEqualPrefix(runtime, ItemsOf(a), ItemsOf(b)) == a.size;
}

bool EqualDicts(Runtime& runtime, const Dict& a, const Dict& b) {
  if (&a == &b) return true;
  return a.size() == b.size() &&
         std::all_of(a.entries().begin(), a.entries().end(), [&](const Dict::Entry& entry) {
           const Value* other = FindKey(runtime, b, entry.key);
           return other && Equal(runtime, entry.value, *other);
         });
}

bool Contains(Runtime& runtime, const Value& whole, const Value& part) {
  if (const String* string = whole.If<String>()) {
    return FindText(runtime, string->text, ExpectString(part)) != std::string_view::npos;
  }
  if (const Dict* dict = whole.Object<const Dict>()) {
    if (part.Is<const Dict*>() || part.Is<Sequence>()) FailExpected("a key", part);
    return FindKey(runtime, *dict, part) != nullptr;
  }
  const Items items = Iterate(runtime, whole);
  for (size_t i = 0; i < items.size(); ++i) {
    if (!Equal(runtime, items[i], part)) continue;
    PutBack(whole, items.subspan(i + 1));
    return true;
  }
  return false;
}

// Returns whether it overflowed.
bool RaiseInteger(int64_t base, int64_t exponent, int64_t& result) {
  for (result = 1; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1 && __builtin_mul_overflow(result, base, &result)) return true;
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
  }
  return false;
}

int64_t ComputeIntegers(int64_t a, std::string_view op, int64_t b) {
  int64_t result = 0;
  bool overflow = false;
  if (op == "+") {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (op == "-") {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (op == "*") {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (op == "**") {
    overflow = RaiseInteger(a, b, result);
  } else if (b == -1) {  // The one divisor with which C++'s division can overflow.
    return op == "%" ? 0 : ComputeIntegers(0, "-", a);
  } else {  // Python rounds the quotient down, C++ towards zero.
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    result = op == "%" ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
  }
  if (overflow) Fail(a, " ", op, " ", b, " does not fit in 64 bits");
  return result;
}

double ComputeFloats(double a, std::string_view op, double b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "/") return a / b;
  if (op == "**") {
    const double power = std::pow(a, b);
    if (!std::isfinite(power)) Fail(a, " ** ", b, " is not a finite real number");
    return power;
  }
  const double remainder = std::fmod(a, b);
  const bool rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
  if (op == "%") return std::copysign(remainder + (rounded_up ? b : 0), b);
  return std::copysign(std::round((a - remainder) / b) - (rounded_up ? 1 : 0), a / b);
}

Value ComputeNumbers(const Value& a, std::string_view op, const Value& b) {
  if ((op == "/" || op == "//" || op == "%") && !IsTrue(b)) Fail("division by zero");
  const auto left = AsInteger(a);
  const auto right = AsInteger(b);
  if (left && right && op != "/" && (op != "**" || *right >= 0)) {
    return ComputeIntegers(*left, op, *right);
  }
  return ComputeFloats(*AsNumber(a), op, *AsNumber(b));
}

Value Add(Runtime& runtime, const Value& a, const Value& b) {
  const String* left = a.If<String>();
  const String* right = b.If<String>();
  if (left && right) {
    if (!left->markup && !right->markup) return String{runtime.Concat(left->text, right->text)};
    return String{runtime.Concat(Escape(runtime, *left).text, Escape(runtime, *right).text),
                  /*markup=*/true};
  }
  if (!AreLikeSequences(a, b)) FailOperands(a, "+", b);
  const Items items = runtime.Concat(ItemsOf(*a.If<Sequence>()), ItemsOf(*b.If<Sequence>()));
  return Sequence{items.data(), items.size(), a.If<Sequence>()->kind};
}

Value Repeat(Runtime& runtime, const Value& unit, int64_t count) {
  if (!unit.Is<String>() && !IsListOrTuple(unit)) FailOperands(unit, "*", count);
  if (count <= 0) return Slice(runtime, unit, 0, 0, None{});
  if (count == 1) return unit;
  const Value half = Repeat(runtime, unit, count / 2);
  const Value doubled = Add(runtime, half, half);
  return count % 2 == 0 ? doubled : Add(runtime, doubled, unit);
}

}  // namespace

bool IsListOrTuple(const Value& value) {
  const Sequence* sequence = value.If<Sequence>();
  return sequence && (sequence->kind == Sequence::kList || sequence->kind == Sequence::kTuple);
}

bool Equal(Runtime& runtime, const Value& a, const Value& b) {
  const Runtime::Level level(runtime);
  if (AsNumber(a) && AsNumber(b)) return Widen(a) == Widen(b);
  if (a.index() != b.index()) return false;
  if (a.Is<Undefined>() || a.Is<None>()) return true;
  if (const String* string = a.If<String>()) {
    return string->text.size() == b.If<String>()->text.size() && std::is_eq(Compare(runtime, a, b));
  }
  if (a.Is<Sequence>()) return EqualSequences(runtime, *a.If<Sequence>(), *b.If<Sequence>());
  if (a.Is<const Dict*>()) return EqualDicts(runtime, ExpectDict(a), ExpectDict(b));
  if (a.Is<Namespace*>()) return a.Object<Namespace>() == b.Object<Namespace>();
  FailOperands(a, "==", b);
}

std::partial_ordering Compare(Runtime& runtime, const Value& a, const Value& b) {
  const Runtime::Level level(runtime);
  if (AsNumber(a) && AsNumber(b)) return Widen(a) <=> Widen(b);
  if (a.Is<String>() && b.Is<String>()) {  // UTF-8 sorts as its code points do.
    runtime.Spend(std::min(ExpectString(a).size(), ExpectString(b).size()) / 256);
    return ExpectString(a) <=> ExpectString(b);
  }
  if (!AreLikeSequences(a, b)) FailOperands(a, "an ordering", b);
  const Items left = ItemsOf(*a.If<Sequence>());
  const Items right = ItemsOf(*b.If<Sequence>());
  const size_t i = CountEqualPrefix(runtime, left, right);
  if (i == left.size() || i == right.size()) return left.size() <=> right.size();
  return Compare(runtime, left[i], right[i]);
}

bool Holds(Runtime& runtime, const Value& a, std::string_view op, const Value& b) {
  if (op == "==") return Equal(runtime, a, b);
  if (op == "!=") return !Equal(runtime, a, b);
  if (op == "in") return Contains(runtime, b, a);
  if (op == "not in") return !Contains(runtime, b, a);
  const std::partial_ordering order = Compare(runtime, a, b);
  if (op == "<") return std::is_lt(order);
  if (op == "<=") return std::is_lteq(order);
  return op == ">" ? std::is_gt(order) : std::is_gteq(order);
}

Value Compute(Runtime& runtime, const Value& a, std::string_view op, const Value& b) {
  if (op == "~") {
    return String{runtime.Concat(ToString(runtime, a).text, ToString(runtime, b).text)};
  }
  if (AsNumber(a) && AsNumber(b)) return ComputeNumbers(a, op, b);
  if (op == "+") return Add(runtime, a, b);
  if (op == "*" && AsInteger(b)) return Repeat(runtime, a, *AsInteger(b));
  if (op == "*" && AsInteger(a)) return Repeat(runtime, b, *AsInteger(a));
  if (op == "%" && a.Is<String>()) Unsupported(0, "formatting a string with %");
  FailOperands(a, op, b);
}

Value ApplySign(std::string_view op, const Value& value) {
  if (const double* number = value.If<double>()) return op == "-" ? -*number : *number;
  return ComputeIntegers(0, op, ExpectInteger(value));
}

size_t FindText(Runtime& runtime, std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  if (part.size() > text.size()) return text.npos;
  const void* found = memmem(text.data(), text.size(), part.data(), part.size());
  const size_t offset = found ? static_cast<const char*>(found) - text.data() : text.npos;
  runtime.Scan(found ? offset + part.size() : text.size());
  return offset;
}

}  // namespace kvrelay::jinja
