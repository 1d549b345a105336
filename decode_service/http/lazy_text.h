#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <string>

namespace kvrelay::http {

// JSON text whose long lists are formatted only as they are read, so that a large reply never has
// to be in memory, and writing it can pause anywhere. Not thread-safe.
class LazyText {
 public:
  // Appends the JSON of one item of a list to `text`.
  using ItemWriter = std::function<void(size_t index, std::string& text)>;

  void Append(std::string text);
  // Appends a list, brackets included. `write` is called once for each item, in order.
  void AppendList(size_t num_items, ItemWriter write);

  // Moves text from the front to `out`, until none is left or `out` has at least `size_bytes`.
  void MoveTo(std::string& out, size_t size_bytes);
  bool empty() const { return parts_.empty(); }

 private:
  // Text, and then the items of a list if `num_items` is not 0.
  struct Part {
    std::string text;
    size_t num_items = 0;
    size_t num_written = 0;
    ItemWriter write;
  };

  std::deque<Part> parts_;
};

}  // namespace kvrelay::http
