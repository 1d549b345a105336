#pragma once

#include <functional>

#include "common/text/template/value.h"

namespace kvrelay::jinja {

// A running `for`, which the template sees as `loop`. As in Jinja, its condition is applied to an
// item only once the item is needed, so it sees what earlier rounds did to a namespace.
class Loop {
 public:
  using Condition = std::function<bool(const Value&)>;

  // Without a `condition`, every item is visited.
  Loop(Items source, Condition condition) : source_(source), condition_(std::move(condition)) {}

  // Moves on to the next item, if there is one.
  std::optional<Value> Next() { return Item(++index_); }

  // Ends the loop, after which its attributes fail. Returns the items it never looked at.
  Items Finish();

  // index, first, last, previtem and so on; Undefined for other names.
  Value Attribute(std::string_view name);

 private:
  std::optional<Value> Item(int64_t index);
  int64_t Size();

  Items source_;
  Condition condition_;
  std::vector<Value> accepted_;  // Used only with a condition.
  size_t num_read_ = 0;          // How many items of `source_` have been read.
  int64_t index_ = -1;
  bool finished_ = false;
};

}  // namespace kvrelay::jinja
