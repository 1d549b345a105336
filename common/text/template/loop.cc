#include "common/text/template/loop.h"

#include <algorithm>

#include "common/text/template/error.h"

namespace kvrelay::jinja {

Items Loop::Finish() {
  finished_ = true;
  condition_ = nullptr;
  accepted_ = std::vector<Value>();
  return source_.subspan(num_read_);
}

Value Loop::Attribute(std::string_view name) {
  if (finished_) Fail("'loop' is used after its loop has ended");
  if (name == "index0") return index_;
  if (name == "index") return index_ + 1;
  if (name == "first") return index_ == 0;
  if (name == "last") return !Item(index_ + 1);
  if (name == "length") return Size();
  if (name == "revindex") return Size() - index_;
  if (name == "revindex0") return Size() - index_ - 1;
  if (name == "previtem") return Item(index_ - 1).value_or(Undefined{name});
  if (name == "nextitem") return Item(index_ + 1).value_or(Undefined{name});
  if (name == "depth") return 1;
  if (name == "depth0") return 0;
  return Undefined{name};
}

std::optional<Value> Loop::Item(int64_t index) {
  if (index < 0) return std::nullopt;
  if (!condition_) {
    if (index >= std::ssize(source_)) return std::nullopt;
    num_read_ = std::max<size_t>(num_read_, index + 1);
    return source_[index];
  }
  while (index >= std::ssize(accepted_)) {
    if (num_read_ == source_.size()) return std::nullopt;
    const Value& item = source_[num_read_++];
    if (condition_(item)) accepted_.push_back(item);
  }
  return accepted_[index];
}

int64_t Loop::Size() {
  Item(std::ssize(source_) - 1);
  return condition_ ? accepted_.size() : source_.size();
}

}  // namespace kvrelay::jinja
