// The global functions: Jinja's, and the two that transformers adds.

#include <chrono>
#include <ctime>

#include "common/text/template/access.h"
#include "common/text/template/builtins.h"
#include "common/text/template/error.h"
#include "common/text/template/format.h"
#include "common/text/template/unicode.h"

namespace kvrelay::jinja {
namespace {

// `source` is a dict, or yields pairs of key and value.
Dict ToDict(Runtime& runtime, const Value& source) {
  ExpectDefined(source);
  if (const Dict* dict = source.Object<const Dict>()) return *dict;
  Dict dict;
  for (const Value& item : Iterate(runtime, source)) {
    runtime.Spend(1);
    const Items pair = Iterate(runtime, item);
    if (pair.size() != 2) Fail("expected a key and a value, found ", pair.size(), " items");
    SetKey(runtime, dict, pair[0], pair[1]);
  }
  return dict;
}

Dict GatherDict(const Call& call) {
  const std::vector<Value>& positional = call.arguments.positional;
  if (positional.size() > 1) Fail("'", call.builtin.name, "' takes one dict, and keywords");
  Dict dict = positional.empty() ? Dict() : ToDict(call.runtime, positional[0]);
  for (const auto& [key, value] : call.arguments.keywords.entries()) dict.Set(key, value);
  return dict;
}

Value Range(const Call& call) {
  constexpr size_t kMaxSize = 100'000;  // as in Jinja's sandbox
  const bool has_start = call.arguments.positional.size() > 1;
  const int64_t stop = ExpectInteger(call.Get(has_start ? 1 : 0));
  const int64_t step = ExpectInteger(call.Get(2, 1));
  if (call.arguments.keywords.size() != 0) Fail("'range' takes no keywords");
  if (step == 0) Fail("the step of a range cannot be zero");
  std::vector<Value> items;
  for (int64_t i = has_start ? ExpectInteger(call.Get(0)) : 0; step > 0 ? i < stop : i > stop;) {
    if (items.size() == kMaxSize) Fail("a range has more than ", kMaxSize, " items");
    call.runtime.Append(items, i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return call.runtime.NewSequence(items, Sequence::kRange);
}

// Python fills in these itself; the time it formats has no zone.
std::string ResolvePythonDirectives(std::string_view format, int64_t microseconds) {
  std::string out;
  for (size_t i = 0; i < format.size();) {
    const std::string_view piece = format.substr(i, format[i] == '%' ? 2 : 1);
    i += piece.size();
    if (piece == "%f") {
      out += Cat(absl::Dec(microseconds, absl::kZeroPad6));
    } else if (piece != "%z" && piece != "%Z") {
      out += piece;
    }
  }
  return out;
}

Value StrftimeNow(const Call& call) {
  const std::string_view format = ExpectString(call.Get(0));
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const std::time_t seconds = now / std::chrono::seconds(1);
  std::tm local;
  localtime_r(&seconds, &local);
  call.runtime.Spend(format.size() + 16);
  // The leading space tells an empty result from one that did not fit.
  const std::string resolved =
      " " + ResolvePythonDirectives(format, now / std::chrono::microseconds(1) % 1'000'000);
  char buffer[1024];
  const size_t size = std::strftime(buffer, sizeof buffer, resolved.c_str(), &local);
  if (size == 0 || FindInvalidUtf8({buffer, size})) {
    Fail("'strftime_now' must give valid text of under ", sizeof buffer, " bytes");
  }
  return call.runtime.NewString({buffer + 1, size - 1}, call.runtime.SourceOf(format));
}

constexpr Builtin kFunctions[] = {
    {"dict", "*", [](const Call& c) -> Value { return c.runtime.NewDict(GatherDict(c)); }},
    {"namespace", "*",
     [](const Call& c) -> Value { return c.runtime.NewNamespace(GatherDict(c)); }},
    {"raise_exception", "message",
     [](const Call& c) -> Value { Fail(ToString(c.runtime, c.Get(0)).text); }},
    {"range", "start stop? step?", Range},
    {"strftime_now", "format", StrftimeNow},
};

}  // namespace

std::span<const Builtin> Functions() { return kFunctions; }

}  // namespace kvrelay::jinja
