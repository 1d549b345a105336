#include "decode_service/http/fields.h"

#include <cmath>
#include <limits>

#include "common/base/status.h"

namespace kvrelay::http {

Fields::Fields(const OrderedJson& object, std::string prefix, Fields* parent)
    : object_(object), prefix_(std::move(prefix)), parent_(parent) {
  if (object.is_object()) return;
  status_ = InvalidArgument(prefix_.empty() ? "the body" : prefix_.substr(0, prefix_.size() - 1),
                            " must be a JSON object");
}

const OrderedJson* Fields::Take(const char* name) {
  taken_.insert(name);
  const auto member = object_.find(name);
  return member == object_.end() || member->is_null() ? nullptr : &*member;
}

const OrderedJson* Fields::TakeUnlessOff(const char* name) {
  const OrderedJson* value = Take(name);
  return value && !IsOff(*value) ? value : nullptr;
}

OrderedJson Fields::TakeRest() {
  OrderedJson rest = OrderedJson::object();
  if (!object_.is_object()) return rest;
  for (const auto& [name, value] : object_.items()) {
    if (taken_.insert(name).second && !value.is_null()) rest[name] = value;
  }
  return rest;
}

void Fields::Ignore(std::initializer_list<const char*> names) {
  taken_.insert(names.begin(), names.end());
}

std::optional<bool> Fields::Bool(const char* name) {
  const OrderedJson* value = Take(name);
  if (value && value->is_boolean()) return value->get<bool>();
  if (value) Fail(name, "must be true or false");
  return std::nullopt;
}

std::optional<float> Fields::Number(const char* name) {
  const OrderedJson* value = Take(name);
  if (value && value->is_number()) return value->get<float>();
  if (value) Fail(name, "must be a number");
  return std::nullopt;
}

std::optional<int> Fields::Integer(const char* name) {
  const OrderedJson* value = Take(name);
  const std::optional<int> integer = value ? AsInteger(*value) : std::nullopt;
  if (value && !integer) Fail(name, "must be a whole number of at most 32 bits");
  return integer;
}

std::optional<std::string> Fields::Text(const char* name) {
  const OrderedJson* value = Take(name);
  if (value && value->is_string()) return value->get<std::string>();
  if (value) Fail(name, "must be a string");
  return std::nullopt;
}

std::vector<Token> Fields::Tokens(const char* name) {
  const OrderedJson* value = Take(name);
  std::optional<std::vector<Token>> tokens = value ? AsTokens(*value) : std::vector<Token>();
  if (!tokens) Fail(name, "must be a list of token ids");
  return std::move(tokens).value_or(std::vector<Token>());
}

void Fields::Refuse(std::span<const Refusal> refusals) {
  for (const auto& [name, why] : refusals) {
    if (TakeUnlessOff(name)) Fail(name, Cat("is not supported: ", why));
  }
}

void Fields::Only(const char* name, const OrderedJson& neutral, std::string_view why) {
  const OrderedJson* value = TakeUnlessOff(name);
  if (value && *value != neutral)
    Fail(name, Cat("is not supported, except as ", neutral.dump(), ": ", why));
}

void Fields::Fail(std::string_view name, std::string_view complaint) {
  status_.Update(InvalidArgument(prefix_, name, " ", complaint));
}

absl::Status Fields::Finish() {
  if (!status_.ok()) return status_;
  for (const auto& [name, value] : object_.items()) {
    if (value.is_null() || !taken_.insert(name).second) continue;
    for (Fields* reader = this; reader; reader = reader->parent_) ++reader->num_unknown_;
  }
  return status_;
}

bool IsOff(const OrderedJson& value) {
  if (value.is_string()) return value.get_ref<const std::string&>().empty();
  return value.is_null() || value == false || (value.is_array() && value.empty());
}

std::optional<int> AsInteger(const OrderedJson& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::trunc(number) || std::abs(number) > std::numeric_limits<int>::max())
    return std::nullopt;
  return static_cast<int>(number);
}

std::optional<std::vector<Token>> AsTokens(const OrderedJson& value) {
  if (!value.is_array()) return std::nullopt;
  std::vector<Token> tokens;
  for (const OrderedJson& item : value) {
    const std::optional<int> token = AsInteger(item);
    if (!token) return std::nullopt;
    tokens.push_back(*token);
  }
  return tokens;
}

}  // namespace kvrelay::http
