#include "common/text/template/json_reader.h"

#include <limits>

#include "common/base/json.h"
#include "common/text/template/error.h"

namespace kvrelay::jinja {
namespace {

// Builds values from the parser's events: Json itself would sort the keys and round big integers.
class Builder final : public Json::json_sax_t {
 public:
  explicit Builder(Runtime& runtime) : runtime_(runtime), open_(1) {}

  Value result() const { return open_[0][0]; }

  bool null() override { return Add(None{}); }
  bool boolean(bool flag) override { return Add(flag); }
  bool number_integer(int64_t number) override { return Add(number); }
  bool number_unsigned(uint64_t number) override {
    if (number > std::numeric_limits<int64_t>::max()) FailTooBig(Cat(number));
    return Add(static_cast<int64_t>(number));
  }
  bool number_float(double number, const std::string& text) override {
    if (text.find_first_not_of("-0123456789") == text.npos) FailTooBig(text);
    return Add(number);
  }
  bool string(std::string& text) override { return Add(runtime_.NewString(text, Source::kClient)); }
  bool key(std::string& text) override { return string(text); }
  bool binary(Json::binary_t&) override { Fail("JSON text holds no binary values"); }

  bool start_array(size_t) override { return Open(); }
  bool end_array() override { return Add(runtime_.NewSequence(Close())); }

  bool start_object(size_t) override { return Open(); }
  bool end_object() override {
    const std::vector<Value> members = Close();
    Dict dict;
    for (size_t i = 0; i < members.size(); i += 2) dict.Set(members[i], members[i + 1]);
    return Add(runtime_.NewDict(std::move(dict)));
  }

  bool parse_error(size_t position, const std::string&, const Json::exception&) override {
    Fail("not valid JSON, at byte ", position);
  }

 private:
  [[noreturn]] static void FailTooBig(std::string_view digits) {
    Fail("the integer ", digits, " does not fit in a signed 64-bit integer; send it as a string");
  }

  bool Add(const Value& value) {
    runtime_.Append(open_.back(), value);
    return true;
  }

  bool Open() {
    if (open_.size() > kMaxJsonDepth) Fail("JSON nests more than ", kMaxJsonDepth, " levels deep");
    open_.emplace_back();
    return true;
  }

  std::vector<Value> Close() {
    std::vector<Value> items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  Runtime& runtime_;
  // The root, then the items of each unfinished array or object; keys and values alternate.
  std::vector<std::vector<Value>> open_;
};

}  // namespace

absl::StatusOr<Value> ReadJson(Runtime& runtime, std::string_view text) {
  return Catching([&] {
    Builder builder(runtime);
    Json::sax_parse(text, &builder);
    return builder.result();
  });
}

}  // namespace kvrelay::jinja
