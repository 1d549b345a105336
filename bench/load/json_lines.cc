#include "bench/load/json_lines.h"

#include <absl/strings/ascii.h>

#include <cmath>

#include "bench/load/csv.h"
#include "common/base/parse_number.h"
#include "common/base/status.h"

namespace kvrelay::load {
namespace {

Json WithPlainKeys(const Json& value) {
  if (!value.is_object()) return value;
  Json plain = Json::object();
  for (const auto& [key, member] : value.items()) plain[PlainName(key)] = member;
  return plain;
}

}  // namespace

absl::Status ForEachJsonLine(std::string_view text,
                             absl::FunctionRef<absl::Status(const Json&)> take) {
  if (const Json list = ParseJson(text).value_or(Json()); list.is_array()) {
    for (size_t i = 0; i < list.size(); ++i)
      KVRELAY_RETURN_IF_ERROR(Annotate(take(WithPlainKeys(list[i])), Cat("item ", i + 1)));
    return absl::OkStatus();
  }
  int number = 0;
  for (std::string& line : SplitLines(text)) {
    ++number;
    absl::StripAsciiWhitespace(&line);
    if (line.empty() || line.starts_with('#')) continue;
    const absl::StatusOr<Json> value = ParseJson(line);
    KVRELAY_RETURN_IF_ERROR(
        Annotate(value.ok() ? take(WithPlainKeys(*value)) : value.status(), Cat("line ", number)));
  }
  return absl::OkStatus();
}

double NumberOf(const Json& value) {
  if (value.is_string()) return ParseNumber<double>(value.get<std::string>()).value_or(NAN);
  return value.is_number() ? value.get<double>() : NAN;
}

absl::StatusOr<int> WholeMember(const Json& object, std::string_view name, int min, int max) {
  const Json* member = FindMember(object, PlainName(name));
  if (!member) return InvalidArgument(name, " is missing");
  const double number = NumberOf(*member);
  if (number >= min && number <= max && number == std::trunc(number))
    return static_cast<int>(number);
  return InvalidArgument(name, " must be a whole number from ", min, " to ", max,
                         member->is_primitive() ? ", not " + member->dump() : "");
}

}  // namespace kvrelay::load
