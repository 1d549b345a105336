#include "common/base/json.h"

#include "common/base/file.h"
#include "common/base/status.h"

namespace kvrelay {

namespace {

constexpr size_t kMaxDepth = 64;
constexpr int kMaxMembers = 1024;

// Stops at whatever is beyond those limits.
class SizeGuard final : public Json::json_sax_t {
 public:
  const absl::Status& status() const { return status_; }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(int64_t) override { return true; }
  bool number_unsigned(uint64_t) override { return true; }
  bool number_float(double, const std::string&) override { return true; }
  bool string(std::string&) override { return true; }
  bool binary(Json::binary_t&) override { return true; }
  bool parse_error(size_t, const std::string&, const Json::exception&) override { return false; }

  bool start_object(size_t size) override { return start_array(size); }
  bool end_object() override { return end_array(); }
  bool start_array(size_t) override {
    num_members_.push_back(0);
    if (num_members_.size() > kMaxDepth)
      status_ = InvalidArgument("the JSON nests more than ", kMaxDepth, " levels deep");
    return status_.ok();
  }
  bool end_array() override {
    num_members_.pop_back();
    return true;
  }
  bool key(std::string&) override {
    if (++num_members_.back() > kMaxMembers)
      status_ = InvalidArgument("a JSON object has more than ", kMaxMembers, " members");
    return status_.ok();
  }

 private:
  std::vector<int> num_members_;  // of each unfinished object or array
  absl::Status status_;
};

template <typename Result>
absl::StatusOr<Result> Parse(std::string_view text) {
  try {
    return Result::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // "[json.exception.kind.id] description"
    return InvalidArgument("not valid JSON: ", what.substr(what.find("] ") + 2));
  }
}

}  // namespace

absl::StatusOr<Json> ParseJson(std::string_view text) { return Parse<Json>(text); }

absl::StatusOr<OrderedJson> ParseOrderedJson(std::string_view text) {
  SizeGuard guard;
  Json::sax_parse(text, &guard);
  KVRELAY_RETURN_IF_ERROR(guard.status());
  return Parse<OrderedJson>(text);
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<Json> json = ParseJson(text);
  if (!json.ok()) return Annotate(json.status(), path.string());
  if (!json->is_object()) return InvalidArgument(path.string(), " does not hold a JSON object");
  return json;
}

const Json* FindMember(const Json& object, std::string_view key) {
  const auto member = object.find(key);
  return member == object.end() || member->is_null() ? nullptr : &*member;
}

}  // namespace kvrelay
