#include "common/base/json.h"

#include <map>
#include <span>

#include "common/base/file.h"
#include "common/base/json_string.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

struct SizeLimits {
  size_t max_members = SIZE_MAX;  // of one object
  size_t max_values = SIZE_MAX;
};

void Fill(Json::object_t& object, std::span<std::string> keys, std::span<Json> values) {
  for (size_t i = 0; i < keys.size(); ++i) object[std::move(keys[i])] = std::move(values[i]);
}

// Added one by one, each member would be searched for, and growing would copy all that they hold.
void Fill(OrderedJson::object_t& object, std::span<std::string> keys,
          std::span<OrderedJson> values) {
  object.reserve(keys.size());
  std::map<std::string_view, size_t> places;
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto [place, is_new] = places.emplace(keys[i], object.size());
    if (is_new) object.emplace_back(keys[i], nullptr);
    object.data()[place->second].second = std::move(values[i]);
  }
}

// Builds a value from the parser's events, and stops at whatever is beyond the limits.
template <typename Value>
class Builder final : public Value::json_sax_t {
 public:
  static absl::StatusOr<Value> Parse(std::string_view text, SizeLimits limits) {
    Builder builder(limits);
    if (!Value::sax_parse(text, &builder)) return builder.status_;
    return std::move(builder.open_.front().values.front());
  }

  bool null() override { return Add(nullptr); }
  bool boolean(bool flag) override { return Add(flag); }
  bool number_integer(int64_t number) override { return Add(number); }
  bool number_unsigned(uint64_t number) override { return Add(number); }
  bool number_float(double number, const std::string&) override { return Add(number); }
  bool string(std::string& text) override { return Add(text); }
  bool binary(typename Value::binary_t& bytes) override { return Add(bytes); }

  bool start_array(size_t) override {
    if (open_.size() > kMaxJsonDepth)
      return Refuse("the JSON nests more than ", kMaxJsonDepth, " levels deep");
    open_.emplace_back();
    return true;
  }
  bool end_array() override { return Add(Close().values); }

  bool start_object(size_t size) override { return start_array(size); }
  bool key(std::string& text) override {
    if (open_.back().keys.size() == limits_.max_members)
      return Refuse("a JSON object has more than ", limits_.max_members, " members");
    open_.back().keys.push_back(text);
    return true;
  }
  bool end_object() override {
    Unfinished members = Close();
    typename Value::object_t object;
    Fill(object, members.keys, members.values);
    return Add(std::move(object));
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    constexpr size_t kMaxBytes = 300;            // it quotes a token of any length
    const std::string_view what = error.what();  // "[json.exception.kind.id] description"
    return Refuse("not valid JSON: ", what.substr(what.find("] ") + 2, kMaxBytes));
  }

 private:
  struct Unfinished {
    std::vector<std::string> keys;
    std::vector<Value> values;
  };

  explicit Builder(SizeLimits limits) : limits_(limits) {}

  bool Add(Value value) {
    if (++num_values_ > limits_.max_values)
      return Refuse("the JSON holds more than ", limits_.max_values, " values");
    open_.back().values.push_back(std::move(value));
    return true;
  }

  Unfinished Close() {
    Unfinished last = std::move(open_.back());
    open_.pop_back();
    return last;
  }

  template <typename... Pieces>
  bool Refuse(const Pieces&... pieces) {
    status_ = InvalidArgument(pieces...);
    return false;
  }

  const SizeLimits limits_;
  std::vector<Unfinished> open_{1};  // the root, then each array or object that has begun
  size_t num_values_ = 0;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Json> ParseJson(std::string_view text) { return Builder<Json>::Parse(text, {}); }

absl::StatusOr<OrderedJson> ParseOrderedJson(std::string_view text) {
  return Builder<OrderedJson>::Parse(text, {.max_members = 1024, .max_values = 1 << 21});
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<Json> json = ParseJson(text);
  if (!json.ok()) return Annotate(json.status(), path.string());
  if (!json->is_object()) return InvalidArgument(path.string(), " does not hold a JSON object");
  return json;
}

std::string JsonString(std::string_view text) {
  return Json(text).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

const Json* FindMember(const Json& object, std::string_view key) {
  const auto member = object.find(key);
  return member == object.end() || member->is_null() ? nullptr : &*member;
}

}  // namespace kvrelay
