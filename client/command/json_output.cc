#include "client/command/json_output.h"

#include <absl/strings/ascii.h>
#include <google/protobuf/message.h>

#include <charconv>
#include <nlohmann/json.hpp>

namespace kvrelay::command {
namespace {

using Field = google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using OrderedJson = nlohmann::ordered_json;

OrderedJson ToJson(const Message& message);

// Returns the double that prints as the float does: 0.1, not 0.10000000149.
double Widen(float value) {
  char digits[32];
  double wide = value;
  std::from_chars(digits, std::to_chars(digits, std::end(digits), value).ptr, wide);
  return wide;
}

// Converts element `index` of a repeated field, or the value of a singular one.
OrderedJson ValueOf(const Message& message, const Field* field, int index) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
#define KVRELAY_GET(Type)                                                     \
  (field->is_repeated() ? reflection.GetRepeated##Type(message, field, index) \
                        : reflection.Get##Type(message, field))
  switch (field->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return KVRELAY_GET(Int32);
    case Field::CPPTYPE_INT64:
      return KVRELAY_GET(Int64);
    case Field::CPPTYPE_UINT32:
      return KVRELAY_GET(UInt32);
    case Field::CPPTYPE_UINT64:
      return KVRELAY_GET(UInt64);
    case Field::CPPTYPE_DOUBLE:
      return KVRELAY_GET(Double);
    case Field::CPPTYPE_FLOAT:
      return Widen(KVRELAY_GET(Float));
    case Field::CPPTYPE_BOOL:
      return KVRELAY_GET(Bool);
    case Field::CPPTYPE_ENUM:
      return ShortEnumName(std::string(KVRELAY_GET(Enum)->name()));
    case Field::CPPTYPE_STRING:
      return KVRELAY_GET(String);
    case Field::CPPTYPE_MESSAGE:
      return ToJson(KVRELAY_GET(Message));
  }
#undef KVRELAY_GET
  return nullptr;
}

OrderedJson ToJson(const Message& message) {
  OrderedJson object = OrderedJson::object();
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    const Field* field = type.field(i);
    if (!field->is_repeated()) {
      object[field->name()] = ValueOf(message, field, 0);
      continue;
    }
    OrderedJson& array = object[field->name()] = OrderedJson::array();
    for (int index = 0; index < message.GetReflection()->FieldSize(message, field); ++index) {
      array.push_back(ValueOf(message, field, index));
    }
  }
  return object;
}

std::string Line(const OrderedJson& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, OrderedJson::error_handler_t::replace) + "\n";
}

}  // namespace

std::string JsonLine(const Message& message) { return Line(ToJson(message)); }

std::string JsonLine(const std::vector<std::pair<const char*, const Message*>>& members) {
  OrderedJson object = OrderedJson::object();
  for (const auto& [key, message] : members) object[key] = ToJson(*message);
  return Line(object);
}

std::string JsonLine(const char* key, const std::string& value) { return Line({{key, value}}); }

std::string JsonLine(const char* key, const std::vector<std::string>& values) {
  return Line({{key, values}});
}

std::string SessionJsonLine(const Message& session, const char* key, const Message& more) {
  OrderedJson object = ToJson(session);
  (object[key] = ToJson(more)).erase("session");
  return Line(object);
}

std::string ShortEnumName(const std::string& name) {
  if (name == "FINISH_REASON_TOOL_CALLS") return "tool_calls";
  return absl::AsciiStrToLower(name.substr(name.rfind('_') + 1));
}

}  // namespace kvrelay::command
