#include "decode_service/http/sessions/proto_json.h"

#include <google/protobuf/util/json_util.h>

#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/server/url.h"
#include "decode_service/http/fields.h"

namespace kvrelay::http::sessions {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

// Adds a parameter of the path or the query to `object`. A repeated field may get several.
absl::Status AddParameter(const Descriptor& type, const std::string& name, const std::string& text,
                          OrderedJson& object) {
  const FieldDescriptor* field = type.FindFieldByName(name);
  if (!field) return InvalidArgument("this route has no parameter \"", name, "\"");
  if (FindInvalidUtf8(text)) return InvalidArgument(name, " is not valid UTF-8");
  // Protobuf reads numbers and enums from strings.
  OrderedJson value = text;
  if (field->type() == FieldDescriptor::TYPE_BOOL) {
    if (text != "true" && text != "false") return InvalidArgument(name, " must be true or false");
    value = text == "true";
  }
  const bool is_given = object.contains(name) || object.contains(std::string(field->json_name()));
  if (is_given && !(field->is_repeated() && object[name].is_array())) {
    return InvalidArgument(name, " is given twice, counting the path, the query and the body");
  }
  if (field->is_repeated()) {
    object[name].push_back(std::move(value));
  } else {
    object[name] = std::move(value);
  }
  return absl::OkStatus();
}

// Protobuf renamed this option in its version 26.
template <typename Options>
void PrintZeroValues(Options& options) {
  if constexpr (requires { options.always_print_fields_with_no_presence; }) {
    options.always_print_fields_with_no_presence = true;
  } else {
    options.always_print_primitive_fields = true;
  }
}

}  // namespace

absl::Status ReadMessage(const ApiRequest& request, Fields& body,
                         google::protobuf::Message& message) {
  OrderedJson object = body.TakeRest();
  KVRELAY_RETURN_IF_ERROR(body.Finish());
  const Descriptor& type = *message.GetDescriptor();
  for (const std::string& id : request.path_params) {
    const char* name = type.FindFieldByName("session_id") ? "session_id" : "session_ids";
    KVRELAY_RETURN_IF_ERROR(AddParameter(type, name, id, object));
  }
  for (const auto& [name, text] : ParseQuery(request.exchange->request().query)) {
    KVRELAY_RETURN_IF_ERROR(AddParameter(type, name, text, object));
  }
  const auto status = google::protobuf::util::JsonStringToMessage(object.dump(), &message);
  if (status.ok()) return absl::OkStatus();
  const std::string cause(status.message());
  return InvalidArgument("not a valid ", type.name(), ": ", cause);
}

absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  PrintZeroValues(options);
  std::string json;
  const auto status = google::protobuf::util::MessageToJsonString(message, &json, options);
  if (status.ok()) return json;
  const std::string cause(status.message());
  return absl::InternalError(Cat("cannot print the reply: ", cause));
}

absl::Status ReplyMessage(const ApiRequest& request, const google::protobuf::Message& message) {
  KVRELAY_ASSIGN_OR_RETURN(std::string json, ToJson(message));
  request.ReplyJson(std::move(json));
  return absl::OkStatus();
}

}  // namespace kvrelay::http::sessions
