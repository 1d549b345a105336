#include "decode_service/http/responses/writers.h"

#include <string>
#include <utility>

#include "common/base/json_string.h"
#include "common/base/status.h"
#include "common/server/http_errors.h"

namespace kvrelay::http::responses {
namespace {

class ResponseBodyWriter final : public BodyWriter {
 public:
  explicit ResponseBodyWriter(std::shared_ptr<const ResponseHead> head)
      : response_(std::move(head)) {}

  void Note(int /*prompt*/, GenerationUpdate& update) override {
    response_.set_usage(update.usage);
  }
  void Add(int /*prompt*/, const ChoiceStep& step) override { response_.Add(step); }
  bool WritePart(LazyText& json) override {
    json.Append(response_.ToJson());
    return false;
  }

 private:
  ResponseBuilder response_;
};

// The events about an item's text have this name, and then ".delta" or ".done".
const char* TextEventOf(const OutputItem& item) {
  if (item.type == OutputItem::Type::kCall) return "response.function_call_arguments";
  return item.type == OutputItem::Type::kMessage ? "response.output_text"
                                                 : "response.reasoning_text";
}

// The members with which an event says whose text it is about.
std::string PlaceOf(const OutputItem& item) {
  return Cat(R"("item_id":")", item.id, R"(","output_index":)", item.index,
             item.type == OutputItem::Type::kCall ? "" : R"(,"content_index":0)");
}

const char* LogprobsOf(const OutputItem& item) {
  return item.type == OutputItem::Type::kMessage ? R"(,"logprobs":[])" : "";
}

class ResponseEventWriter final : public EventWriter, private ItemListener {
 public:
  explicit ResponseEventWriter(std::shared_ptr<const ResponseHead> head)
      : response_(std::move(head), this) {}

  void Note(int /*prompt*/, GenerationUpdate& update) override {
    response_.set_usage(update.usage);
  }

  void Begin(Events& events) override {
    events_ = &events;
    EmitResponse("created", response_.ToJson());
    EmitResponse("in_progress", response_.ToJson());
  }

  void Write(int /*prompt*/, const ChoiceStep& step, Events& events) override {
    events_ = &events;
    response_.Add(step);
  }

  void End(Events& events) override {
    events_ = &events;
    EmitResponse(response_.status(), response_.ToJson());
  }

  // Some clients act on the first of these events, and others on the second. The first has the
  // fault both as its own members and as `error`, for which the openai package raises an exception.
  void Fail(const HttpFailure& failure, Events& events) override {
    events_ = &events;
    const char* const general_code = failure.status == 429   ? "rate_limit_exceeded"
                                     : failure.status == 400 ? "invalid_prompt"
                                                             : "server_error";
    const std::string fault =
        Cat(R"("code":)", JsonString(failure.code.empty() ? general_code : failure.code),
            R"(,"message":)", JsonString(failure.message));
    const std::string object = OpenAiError(failure);
    Emit("error", Cat(fault, R"(,"param":null,)", object.substr(1, object.size() - 2)));
    EmitResponse("failed", response_.ToJson("failed", Cat("{", fault, "}")));
  }

 private:
  void Opened(const OutputItem& item) override {
    EmitItem("added", item, /*has_part=*/false);
    if (item.type != OutputItem::Type::kCall) EmitPart("added", item);
  }

  void Grew(const OutputItem& item, const std::string& delta) override {
    Emit(Cat(TextEventOf(item), ".delta"),
         Cat(PlaceOf(item), R"(,"delta":)", JsonString(delta), LogprobsOf(item)));
  }

  void Closed(const OutputItem& item) override {
    const bool is_call = item.type == OutputItem::Type::kCall;
    Emit(
        Cat(TextEventOf(item), ".done"),
        Cat(PlaceOf(item),
            is_call ? Cat(R"(,"name":)", JsonString(item.name), R"(,"arguments":)") : R"(,"text":)",
            JsonString(item.text), LogprobsOf(item)));
    if (!is_call) EmitPart("done", item);
    EmitItem("done", item, /*has_part=*/true);
  }

  void EmitResponse(const char* change, const std::string& json) {
    Emit(Cat("response.", change), Cat(R"("response":)", json));
  }

  void EmitItem(const char* change, const OutputItem& item, bool has_part) {
    Emit(Cat("response.output_item.", change),
         Cat(R"("output_index":)", item.index, R"(,"item":)", item.ToJson(has_part)));
  }

  void EmitPart(const char* change, const OutputItem& item) {
    Emit(Cat("response.content_part.", change), Cat(PlaceOf(item), R"(,"part":)", item.PartJson()));
  }

  void Emit(const std::string& type, const std::string& members) {
    events_->Add(type, Cat(R"({"type":")", type, R"(","sequence_number":)", num_events_++, ",",
                           members, "}"));
  }

  ResponseBuilder response_;
  Events* events_ = nullptr;  // Those of the call that is running.
  int64_t num_events_ = 0;
};

}  // namespace

std::unique_ptr<BodyWriter> MakeBodyWriter(std::shared_ptr<const ResponseHead> head) {
  return std::make_unique<ResponseBodyWriter>(std::move(head));
}

std::unique_ptr<EventWriter> MakeEventWriter(std::shared_ptr<const ResponseHead> head) {
  return std::make_unique<ResponseEventWriter>(std::move(head));
}

}  // namespace kvrelay::http::responses
