#include "common/model/settings.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

bool IsWithin(const Json& value, double min, double max) {
  return value.is_number() && value.get<double>() >= min && value.get<double>() <= max;
}

// Some writers spell 8192 as 8192.0.
bool IsIntWithin(const Json& value, int min, int max) {
  return IsWithin(value, min, max) && std::trunc(value.get<double>()) == value.get<double>();
}

template <typename Predicate>
bool IsListOf(const Json& value, Predicate is_item) {
  return value.is_array() && std::all_of(value.begin(), value.end(), is_item);
}

// Nested values are not printed: they may be of any size and depth.
std::string Describe(const Json* value) {
  if (!value) return "not set";
  if (value->is_primitive()) return value->dump();
  return value->is_array() ? Cat("a list of ", value->size()) : "an object";
}

}  // namespace

struct Settings::File {
  std::string path;
  Json json;
  absl::Status status;
};

absl::StatusOr<Settings> Settings::Open(const ModelFiles& files, std::string_view name) {
  KVRELAY_ASSIGN_OR_RETURN(Json object, files.ReadObject(name));
  return Settings(std::move(object), files.PathOf(name));
}

Settings::Settings(Json object, std::string origin, std::string prefix)
    : file_(std::make_shared<File>(File{std::move(origin), std::move(object)})),
      object_(&file_->json),
      prefix_(std::move(prefix)) {}

Settings::Settings(std::shared_ptr<File> file, const Json& object, std::string prefix)
    : file_(std::move(file)), object_(&object), prefix_(std::move(prefix)) {}

bool Settings::Has(std::string_view key) const { return FindMember(*object_, key) != nullptr; }

bool Settings::IsNull(std::string_view key) const { return object_->contains(key) && !Has(key); }

bool Settings::IsText(std::string_view key, std::string_view text) const {
  const Json* value = FindMember(*object_, key);
  return value && value->is_string() && value->get_ref<const std::string&>() == text;
}

std::vector<std::string> Settings::Keys() const {
  std::vector<std::string> keys;
  for (const auto& member : object_->items()) keys.push_back(member.key());
  return keys;
}

bool Settings::Flag(std::string_view key, bool fallback) {
  const Json* value = FindMember(*object_, key);
  if (value && value->is_boolean()) return value->get<bool>();
  if (value) Refuse(key, "it must be true or false");
  return fallback;
}

int Settings::Int(std::string_view key, int fallback, int min, int max) {
  const Json* value = FindMember(*object_, key);
  if (value && IsIntWithin(*value, min, max)) return value->get<int>();
  if (value) Refuse(key, Cat("it must be an integer from ", min, " to ", max));
  return fallback;
}

double Settings::Number(std::string_view key, double fallback, double min, double max) {
  const Json* value = FindMember(*object_, key);
  if (value && IsWithin(*value, min, max)) return value->get<double>();
  if (value) Refuse(key, Cat("it must be a number from ", min, " to ", max));
  return fallback;
}

std::string Settings::Text(std::string_view key, std::string_view fallback) {
  const Json* value = FindMember(*object_, key);
  if (value && value->is_string()) return value->get<std::string>();
  if (value) Refuse(key, "it must be a string");
  return std::string(fallback);
}

std::vector<int> Settings::Ints(std::string_view key) {
  const auto is_int = [](const Json& item) {
    return IsIntWithin(item, std::numeric_limits<int>::min(), std::numeric_limits<int>::max());
  };
  const Json* value = FindMember(*object_, key);
  if (value && is_int(*value)) return {value->get<int>()};
  if (value && IsListOf(*value, is_int)) return value->get<std::vector<int>>();
  if (value) Refuse(key, "it must be an integer or a list of integers");
  return {};
}

std::vector<double> Settings::Numbers(std::string_view key, double min, double max) {
  const Json* value = FindMember(*object_, key);
  if (value && IsListOf(*value, [&](const Json& item) { return IsWithin(item, min, max); })) {
    return value->get<std::vector<double>>();
  }
  if (value) Refuse(key, Cat("it must be a list of numbers from ", min, " to ", max));
  return {};
}

std::vector<std::string> Settings::Texts(std::string_view key) {
  const Json* value = FindMember(*object_, key);
  if (value && IsListOf(*value, [](const Json& item) { return item.is_string(); })) {
    return value->get<std::vector<std::string>>();
  }
  if (value) Refuse(key, "it must be a list of strings");
  return {};
}

Settings Settings::Section(std::string_view key) {
  static const Json kEmpty = Json::object();
  const Json* value = FindMember(*object_, key);
  if (value && !value->is_object()) Refuse(key, "it must be an object");
  return Settings(file_, value && value->is_object() ? *value : kEmpty, Cat(prefix_, key, "."));
}

void Settings::Refuse(std::string_view key, std::string_view reason) {
  Record(absl::StatusCode::kInvalidArgument, key, reason);
}

void Settings::RefuseUnsupported(std::string_view key, std::string_view reason) {
  Record(absl::StatusCode::kUnimplemented, key, reason);
}

absl::Status Settings::status() const { return file_->status; }

void Settings::Record(absl::StatusCode code, std::string_view key, std::string_view reason) {
  file_->status.Update(Error(code, file_->path, ": ", prefix_, key, " is ",
                             IsNull(key) ? "null" : Describe(FindMember(*object_, key)), ", but ",
                             reason));
}

}  // namespace kvrelay
