#include "decode_service/http/lazy_text.h"

#include <utility>

namespace kvrelay::http {

void LazyText::Append(std::string text) {
  if (parts_.empty() || parts_.back().num_items > 0) {
    parts_.push_back({std::move(text)});
  } else {
    parts_.back().text += text;
  }
}

void LazyText::AppendList(size_t num_items, ItemWriter write) {
  Append("[");
  parts_.back().num_items = num_items;
  parts_.back().write = std::move(write);
  Append("]");
}

void LazyText::MoveTo(std::string& out, size_t size_bytes) {
  while (!parts_.empty() && out.size() < size_bytes) {
    Part& part = parts_.front();
    out += std::exchange(part.text, {});
    if (part.num_written == part.num_items) {
      parts_.pop_front();
      continue;
    }
    if (part.num_written > 0) out += ',';
    part.write(part.num_written++, out);
  }
}

}  // namespace kvrelay::http
