#pragma once

#include <absl/status/status.h>

#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/base/json.h"
#include "common/base/token.h"

namespace kvrelay::http {

// Reads the members of one JSON object, where null means absent. It keeps the first fault.
// Members that nobody asks for are ignored and counted, since clients and gateways add their own.
class Fields {
 public:
  // `prefix` comes before the members' names in messages, as in "messages[2].". The reader of
  // a nested object adds its unknown members to the count of `parent`, which must outlive it.
  explicit Fields(const OrderedJson& object, std::string prefix = "", Fields* parent = nullptr);

  const OrderedJson* Take(const char* name);
  // Like Take(), but a value that IsOff() counts as absent.
  const OrderedJson* TakeUnlessOff(const char* name);
  // An object of all the members that have not been taken yet.
  OrderedJson TakeRest();
  // For known fields that change no answer. They are not counted.
  void Ignore(std::initializer_list<const char*> names);

  std::optional<bool> Bool(const char* name);
  std::optional<float> Number(const char* name);
  std::optional<int> Integer(const char* name);
  std::optional<std::string> Text(const char* name);
  std::vector<Token> Tokens(const char* name);

  // A field's name, and why it is not supported.
  using Refusal = std::pair<const char*, const char*>;
  // Refuses each of the fields unless it is absent or off.
  void Refuse(std::span<const Refusal> refusals);
  // Refuses the field unless it is absent, off, or has the one value that changes nothing.
  void Only(const char* name, const OrderedJson& neutral, std::string_view why);

  // Records the fault "<name> <complaint>".
  void Fail(std::string_view name, std::string_view complaint);
  void Update(const absl::Status& status) { status_.Update(status); }

  // Counts the members that nobody has asked for, and returns the first fault.
  absl::Status Finish();
  // The members that Finish() found unread, including those of nested objects.
  int num_unknown() const { return num_unknown_; }

 private:
  const OrderedJson& object_;
  const std::string prefix_;
  Fields* const parent_;
  std::set<std::string> taken_;
  int num_unknown_ = 0;
  absl::Status status_;
};

// Whether the value is one with which clients turn a feature off: null, false, "" or [].
bool IsOff(const OrderedJson& value);

// A whole number that fits, even if it is written as 5.0.
std::optional<int> AsInteger(const OrderedJson& value);
std::optional<std::vector<Token>> AsTokens(const OrderedJson& value);

}  // namespace kvrelay::http
