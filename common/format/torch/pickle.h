// Reads a Python pickle as inert data. Nothing is imported, built or called: a call that the pickle
// asks for is only recorded. Time and memory are bounded, and nothing recurses.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace kvrelay::torch {

// Values may be shared and may contain themselves, so never walk them to an unknown depth.
struct Value {
  enum class Kind {
    kNone,
    kInteger,     // booleans too
    kBigInteger,  // `text` has its little-endian bytes
    kFloat,       // its value is not kept
    kString,
    kSequence,    // a tuple or a list
    kDict,        // ordered or not; keys and values alternate in `items`
    kName,        // `text` is "module.name"
    kCall,        // `items` are a kName and a kSequence of arguments
    kPersistent,  // `items` has the id of an object that is stored outside the pickle
  };

  Kind kind = Kind::kNone;
  int64_t integer = 0;
  std::string text;
  std::vector<const Value*> items;
};

// Owns the values of the pickles that it has read, so the bounds hold for all of them together.
class PickleReader {
 public:
  // Removes one pickle of protocol 2 to 5 from the front of `input`. It is refused if it names
  // anything but collections.OrderedDict and what `is_allowed`.
  absl::StatusOr<const Value*> Read(std::string_view& input,
                                    absl::FunctionRef<bool(std::string_view)> is_allowed);

 private:
  std::deque<Value> values_;
  int64_t num_steps_ = 0;
};

}  // namespace kvrelay::torch
