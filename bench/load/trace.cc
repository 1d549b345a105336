#include "bench/load/trace.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "bench/load/csv.h"
#include "bench/load/json_lines.h"
#include "bench/load/timestamps.h"
#include "common/base/parse_number.h"
#include "common/base/status.h"
#include "kernels/mix.h"

namespace kvrelay::load {
namespace {

using Requests = std::vector<PlannedRequest>;

constexpr int kMaxTraceTokens = 1 << 24;
constexpr int kMooncakeBlockTokens = 512;
constexpr std::array kAzureColumns = {"TIMESTAMP", "ContextTokens", "GeneratedTokens"};

// Returns a passage id that no block of a trace has.
uint64_t OwnId(size_t index) { return Mix(~index); }

absl::Status CheckTime(const PlannedRequest& first, const PlannedRequest& request) {
  constexpr double kYearSeconds = 366 * 86400;
  if (std::abs(request.at_s - first.at_s) <= kYearSeconds) return absl::OkStatus();
  return InvalidArgument("its timestamp is more than a year from the first");
}

struct Header {
  char delimiter;
  std::array<size_t, kAzureColumns.size()> columns;
  size_t num_cells;
};

std::optional<Header> AsHeader(const std::string& line) {
  for (const char delimiter : {',', ';', '\t', '|'}) {
    const std::vector<std::string> cells = SplitCells(line, delimiter);
    Header header{delimiter, {}, cells.size()};
    std::ranges::transform(kAzureColumns, header.columns.begin(), [&](const char* name) {
      return std::ranges::find(cells, PlainName(name), PlainName) - cells.begin();
    });
    if (std::ranges::max(header.columns) < cells.size()) return header;
  }
  return std::nullopt;
}

// Parses a count as spreadsheets write it. A count has no fraction, so groups of three digits are
// thousands, and other zeros after a point are dropped.
absl::StatusOr<int> ParseCount(const std::string& text, const char* column) {
  std::vector<std::string> groups = absl::StrSplit(text, absl::ByAnyChar(",.' "));
  const bool ends_in_zeros =
      groups.size() > 1 && groups.back().find_first_not_of('0') == std::string::npos;
  if (ends_in_zeros && groups.back().size() != 3) groups.pop_back();
  std::string digits = groups.front();
  for (size_t i = 1; i < groups.size(); ++i) digits += groups[i].size() == 3 ? groups[i] : "?";
  const bool has_exponent = text.find_first_of("eE") != std::string::npos;
  const double count = ParseNumber<double>(has_exponent ? text : digits).value_or(-1);
  if (count >= 0 && count <= kMaxTraceTokens && count == std::trunc(count))
    return static_cast<int>(count);
  return InvalidArgument(column, " must be a whole number from 0 to ", kMaxTraceTokens, ", not \"",
                         text, "\"");
}

absl::Status AddAzureRow(const std::vector<std::string>& cells, const Header& header,
                         Requests& requests) {
  const auto extra = cells.begin() + std::min(cells.size(), header.num_cells);
  if (cells.size() <= std::ranges::max(header.columns) ||
      !std::all_of(extra, cells.end(), std::mem_fn(&std::string::empty))) {
    return InvalidArgument("it has ", cells.size(), " cells, and the header ", header.num_cells);
  }
  KVRELAY_ASSIGN_OR_RETURN(const int num_prompt,
                           ParseCount(cells[header.columns[1]], kAzureColumns[1]));
  KVRELAY_ASSIGN_OR_RETURN(const int num_output,
                           ParseCount(cells[header.columns[2]], kAzureColumns[2]));
  requests.push_back({.passages = {{0, num_prompt}}, .max_tokens = num_output});
  return absl::OkStatus();
}

absl::StatusOr<Requests> ParseAzure(std::string_view text) {
  Requests requests;
  std::vector<Cell> times;
  std::optional<Header> header;
  std::array has_only_three_zeros = {false, true, true};  // For each column.
  int number = 0;
  for (const std::string& line : SplitLines(text)) {
    ++number;
    if (const std::optional<Header> found = AsHeader(line)) {
      header = found;  // Files that were concatenated repeat the header.
      continue;
    }
    if (!header || line.starts_with('#')) continue;
    const std::vector<std::string> cells = SplitCells(line, header->delimiter);
    if (std::ranges::all_of(cells, &std::string::empty)) continue;
    KVRELAY_RETURN_IF_ERROR(Annotate(AddAzureRow(cells, *header, requests), Cat("line ", number)));
    times.push_back({number, cells[header->columns[0]]});
    for (const int column : {1, 2}) {
      const std::string& count = cells[header->columns[column]];
      has_only_three_zeros[column] &= count.ends_with(".000") || count.ends_with(",000");
    }
  }
  if (!header) {
    return InvalidArgument(
        "no line has the columns TIMESTAMP, ContextTokens and GeneratedTokens of an Azure trace, "
        "or the timestamp, input_length and output_length of a Mooncake trace");
  }
  if (requests.empty()) return requests;
  if (std::ranges::count(has_only_three_zeros, true) > 0)
    return InvalidArgument(
        "line ", times.front().line,
        ": the counts' three zeros could be thousands or decimals; write them as plain digits");
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<double> offsets, ParseTimestamps(times));
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i].at_s = offsets[i];
    KVRELAY_RETURN_IF_ERROR(
        Annotate(CheckTime(requests.front(), requests[i]), Cat("line ", times[i].line)));
  }
  return requests;
}

absl::Status AddMooncakeLine(const Json& line, Requests& requests) {
  const Json* time = FindMember(line, "timestamp");
  if (!time || std::isnan(NumberOf(*time)))
    return InvalidArgument("timestamp must be a number of milliseconds");
  PlannedRequest request{.at_s = NumberOf(*time) / 1000};
  KVRELAY_ASSIGN_OR_RETURN(int num_left, WholeMember(line, "input_length", 0, kMaxTraceTokens));
  KVRELAY_ASSIGN_OR_RETURN(request.max_tokens,
                           WholeMember(line, "output_length", 0, kMaxTraceTokens));
  static const Json kNone = Json::array();
  const Json* ids = FindMember(line, "hashids");
  for (const Json& id : ids ? *ids : kNone) {
    const double number = NumberOf(id);
    if (!ids->is_array() || number != std::trunc(number))
      return InvalidArgument("hash_ids must be a list of whole numbers");
    // A large hash would lose digits as a double.
    const uint64_t key = id.is_number_integer() ? id.get<uint64_t>() : std::llrint(number);
    request.passages.push_back({Mix(key), std::min(num_left, kMooncakeBlockTokens)});
    num_left -= request.passages.back().num_words;
  }
  request.passages.push_back({0, num_left});
  requests.push_back(std::move(request));
  return CheckTime(requests.front(), requests.back());
}

absl::StatusOr<std::vector<Message>> ParseMessages(const Json& list) {
  std::vector<Message> messages;
  for (const Json& item : list) {
    const Json *role = FindMember(item, "role"), *content = FindMember(item, "content");
    if (!role || !content || !role->is_string() || !content->is_string()) break;
    messages.push_back({*role, *content});
  }
  if (list.is_array() && !list.empty() && messages.size() == list.size()) return messages;
  return InvalidArgument(
      "messages must be a list of objects, each with a role and a content that are strings");
}

absl::Status AddPrompt(const Json& line, Requests& requests) {
  PlannedRequest& request = requests.emplace_back();
  const Json* text = line.is_string() ? &line : FindMember(line, "prompt");
  const Json* messages = FindMember(line, "messages");
  if (messages && !text) {
    KVRELAY_ASSIGN_OR_RETURN(request.messages, ParseMessages(*messages));
  } else if (text && !messages && text->is_string() && !text->get<std::string>().empty()) {
    request.text = *text;
  } else {
    return InvalidArgument("it needs either a \"prompt\", which is a text, or \"messages\"");
  }
  if (const Json* id = FindMember(line, "id"); id && id->is_primitive())
    request.name = id->is_string() ? id->get<std::string>() : id->dump();
  for (const char* name : {"max_tokens", "max_completion_tokens", "output_tokens"}) {
    if (!FindMember(line, PlainName(name))) continue;
    KVRELAY_ASSIGN_OR_RETURN(request.max_tokens, WholeMember(line, name, 1, kMaxTraceTokens));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Requests> ParseTrace(std::string_view text) {
  Requests requests;
  if (text.find('{') == text.npos || std::ranges::any_of(SplitLines(text), [](const auto& line) {
        return AsHeader(line).has_value();
      })) {
    KVRELAY_ASSIGN_OR_RETURN(requests, ParseAzure(text));
  } else {
    KVRELAY_RETURN_IF_ERROR(
        ForEachJsonLine(text, [&](const Json& line) { return AddMooncakeLine(line, requests); }));
  }
  if (requests.empty()) return InvalidArgument("it holds no request");
  std::ranges::stable_sort(requests, {}, &PlannedRequest::at_s);
  const double first = requests.front().at_s;
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i].at_s -= first;
    requests[i].passages.back().id = OwnId(i);
  }
  return requests;
}

absl::StatusOr<Requests> ParsePrompts(std::string_view text) {
  Requests requests;
  KVRELAY_RETURN_IF_ERROR(
      ForEachJsonLine(text, [&](const Json& line) { return AddPrompt(line, requests); }));
  if (requests.empty()) return InvalidArgument("it holds no prompt");
  return requests;
}

}  // namespace kvrelay::load
