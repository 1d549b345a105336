#include "bench/load/timestamps.h"

#include <absl/strings/str_replace.h>
#include <absl/time/time.h>

#include <algorithm>
#include <optional>

#include "common/base/parse_number.h"
#include "common/base/status.h"

namespace kvrelay::load {
namespace {

constexpr const char* kAdvice = "; write it as 2023-11-16 18:15:46.68";

// Formats of a date whose separators have been replaced by spaces. Only the first two are
// ambiguous.
constexpr const char* kDayFirst = "%d %m %Y";
constexpr const char* kMonthFirst = "%m %d %Y";
constexpr const char* kClearDates[] = {"%Y %m %d", "%d %b %Y", "%b %d %Y", "%a %d %b %Y",
                                       "%a %b %d %Y"};
constexpr const char* kTimes[] = {"%H:%M:%E*S", "%H:%M:%E*S %Ez", "%I:%M:%E*S %p", "%H:%M:%E*S UTC",
                                  "%H:%M:%E*S GMT"};

// Parses a date and a time. A time without seconds is too coarse for a trace, and is refused.
std::optional<absl::Time> ParseTime(const std::string& text, const char* unclear_date) {
  const size_t colon = text.find(':');
  const size_t cut = colon == std::string::npos ? colon : text.find_last_of(" T", colon);
  if (cut == std::string::npos) return std::nullopt;
  const std::string plain = Cat(
      absl::StrReplaceAll(text.substr(0, cut), {{"/", " "}, {"-", " "}, {".", " "}, {",", " "}}),
      "|", absl::StrReplaceAll(text.substr(cut + 1), {{",", "."}}));
  const auto parse = [&](const char* date) -> std::optional<absl::Time> {
    for (const char* time : kTimes) {
      absl::Time result;
      // A two-digit year would be read as one of the first century, so early dates are refused.
      if (absl::ParseTime(Cat(date, " |", time), plain, &result, nullptr) &&
          result >= absl::UnixEpoch())
        return result;
    }
    return std::nullopt;
  };
  for (const char* date : kClearDates) {
    if (const auto time = parse(date)) return time;
  }
  return parse(unclear_date);
}

// Returns each cell's seconds after the first, up to the first cell that cannot be parsed.
std::vector<double> Offsets(std::span<const Cell> cells, const char* unclear_date) {
  std::vector<double> offsets;
  const std::optional<absl::Time> first = ParseTime(cells.front().text, unclear_date);
  for (const Cell& cell : cells) {
    const std::optional<absl::Time> time = ParseTime(cell.text, unclear_date);
    if (!time) break;
    offsets.push_back(absl::ToDoubleSeconds(*time - *first));
  }
  return offsets;
}

absl::StatusOr<double> ParseSeconds(const Cell& cell) {
  const auto number = ParseNumber<double>(absl::StrReplaceAll(cell.text, {{",", "."}}));
  if (number.ok()) return number;
  return InvalidArgument("line ", cell.line, ": the timestamp \"", cell.text,
                         "\" is not a number, as the first one is");
}

absl::StatusOr<std::vector<double>> NumericOffsets(std::span<const Cell> cells, double first) {
  constexpr double kFirstSheetDay = 30'000, kLastSheetDay = 80'000, kFirstEpochMillis = 1e11,
                   kLastEpochMillis = 1e14;
  if ((first > kFirstSheetDay && first < kLastSheetDay) || first > kLastEpochMillis) {
    return InvalidArgument("line ", cells.front().line, ": the unit of the timestamp ",
                           cells.front().text,
                           " is unclear, as spreadsheets count days so; count seconds from 0, or",
                           std::string_view(kAdvice).substr(1));
  }
  std::vector<double> offsets;
  for (const Cell& cell : cells) {
    KVRELAY_ASSIGN_OR_RETURN(const double number, ParseSeconds(cell));
    offsets.push_back((number - first) / (first > kFirstEpochMillis ? 1000 : 1));
  }
  return offsets;
}

}  // namespace

absl::StatusOr<std::vector<double>> ParseTimestamps(std::span<const Cell> cells) {
  if (const absl::StatusOr<double> first = ParseSeconds(cells.front()); first.ok())
    return NumericOffsets(cells, *first);
  std::vector<double> one = Offsets(cells, kDayFirst), other = Offsets(cells, kMonthFirst);
  if (one.size() < other.size()) one.swap(other);
  if (one.size() < cells.size()) {
    const Cell& bad = cells[one.size()];
    return InvalidArgument("line ", bad.line, ": \"", bad.text,
                           "\" is not a date with a time to the second", kAdvice);
  }
  if (other.size() < one.size() || one == other) return one;
  const Cell& unclear = cells[std::ranges::mismatch(one, other).in1 - one.begin()];
  return InvalidArgument("line ", unclear.line, ": in \"", unclear.text,
                         "\" the day could be the month", kAdvice);
}

}  // namespace kvrelay::load
