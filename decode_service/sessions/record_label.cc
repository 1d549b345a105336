#include "decode_service/sessions/record_label.h"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <map>
#include <optional>
#include <string_view>

#include "common/base/file.h"
#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

// Whether the name is a hexadecimal id followed by one of the suffixes that a worker uses.
bool IsStateFile(const fs::path& path) {
  const std::string name = path.filename();
  const size_t dot = name.find_first_not_of("0123456789abcdef");
  if (dot < 16 || dot == std::string::npos) return false;
  const std::string_view rest = std::string_view{name}.substr(dot);
  return rest.starts_with(kRecordSuffix) || rest.starts_with(kKvSuffix) ||
         rest.ends_with(kLabelSuffix);
}

std::optional<RecordLabel> ParseLabel(const fs::path& path) {
  if (path.extension() != kLabelSuffix) return std::nullopt;
  const std::vector<std::string> parts = absl::StrSplit(path.stem().string(), '.');
  RecordLabel label{{parts[0]}};
  if (parts.size() != 3 || !absl::SimpleAtoi(parts[1], &label.key.tenant) ||
      !absl::WebSafeBase64Unescape(parts[2], &label.name))
    return std::nullopt;
  return label;
}

// Returns the value of a field in a record's raw bytes, or null. The fields are JSON within a
// string of the file's JSON header, so their quotes are escaped once. Quotes within a message or a
// name are escaped twice, and so cannot be mistaken for those of a field.
Json FindField(std::string_view record, std::string_view field) {
  const std::string opening = Cat("\\\"", field, "\\\":");
  const size_t found = record.find(opening);
  if (found == std::string_view::npos) return nullptr;
  const std::string_view rest = record.substr(found + opening.size());
  // The value ends before the next field. A text may itself end in a comma, so try a second place.
  size_t end = 0;
  for (int attempt = 0; attempt < 2; ++attempt) {
    end = rest.find(",\\\"", end + 1);
    if (end == std::string_view::npos) break;
    const Json text = ParseJson(Cat("\"", rest.substr(0, end), "\"")).value_or(Json());
    if (!text.is_string()) break;
    if (absl::StatusOr<Json> value = ParseJson(text.get<std::string>()); value.ok()) return *value;
  }
  return nullptr;
}

}  // namespace

std::string RecordLabel::FileName() const {
  return Cat(key.id, ".", key.tenant, ".", absl::WebSafeBase64Escape(name), kLabelSuffix);
}

FolderContents ScanStateDir(const fs::path& folder) {
  FolderContents contents;
  std::error_code& error = contents.error;
  std::map<std::string, RecordLabel> labels;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    if (!IsStateFile(it->path())) continue;
    contents.files.push_back(it->path());
    if (const std::optional<RecordLabel> label = ParseLabel(it->path()))
      labels[label->key.id] = *label;
  }
  for (const fs::path& path : contents.files) {
    if (path.extension() != kRecordSuffix) continue;
    const auto found = labels.find(path.stem());
    contents.labels.push_back(found != labels.end() ? found->second : SalvageRecord(path).label);
  }
  return contents;
}

SalvagedRecord SalvageRecord(const fs::path& path) {
  SalvagedRecord record{{{path.stem()}}};
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return record;
  const std::string bytes = ReadFile(path).value_or("");
  if (const Json name = FindField(bytes, "name"); name.is_string())
    record.label.name = name.get<std::string>();
  if (const Json tenant = FindField(bytes, "tenant"); tenant.is_number_unsigned())
    record.label.key.tenant = tenant.get<Tenant>();
  if (const Json file = FindField(bytes, "kv_file"); file.is_string())
    record.kv_file = file.get<std::string>();
  record.is_fence = FindField(bytes, "fenced").is_boolean();
  return record;
}

}  // namespace kvrelay
