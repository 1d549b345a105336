#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <utility>

namespace kvrelay {

// The bytes that a connection has yet to send. Small pieces are joined, so that they go out in one
// write; large ones are never copied, and each is freed once it has been sent.
class HttpOutput {
 public:
  void Append(std::string bytes) {
    constexpr size_t kMaxJoinedBytes = 64 << 10;
    if (bytes.empty()) return;
    num_waiting_bytes_ += bytes.size();
    if (!waiting_.empty() && waiting_.back().size() + bytes.size() <= kMaxJoinedBytes) {
      waiting_.back() += bytes;
    } else {
      waiting_.push_back(std::move(bytes));
    }
  }

  // Returns the bytes to write next, which are empty if all has been sent. Only Consume() and
  // Clear() invalidate them.
  std::string_view Next() {
    if (sending_.empty() && !waiting_.empty()) {
      sending_ = std::move(waiting_.front());
      waiting_.pop_front();
      num_waiting_bytes_ -= sending_.size();
    }
    return std::string_view{sending_}.substr(num_sent_bytes_);
  }

  // Notes that the first `num_bytes` of Next() have been written.
  void Consume(size_t num_bytes) {
    num_sent_bytes_ += num_bytes;
    if (num_sent_bytes_ < sending_.size()) return;
    std::string().swap(sending_);
    num_sent_bytes_ = 0;
  }

  void Clear() { *this = {}; }

  size_t num_waiting_bytes() const { return num_waiting_bytes_; }

 private:
  std::string sending_;
  size_t num_sent_bytes_ = 0;  // How much of `sending_` has been written.
  std::deque<std::string> waiting_;
  size_t num_waiting_bytes_ = 0;
};

}  // namespace kvrelay
