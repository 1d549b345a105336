#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "decode_service/serving/generate_request.h"

namespace kvrelay::http::responses {

inline constexpr std::string_view kIdPrefix = "resp_";

// What is known of a response before its first token.
struct ResponseHead {
  std::string id;        // Without kIdPrefix.
  std::string settings;  // A JSON object of the members that no token changes.
};

// One entry of a response's `output`.
struct OutputItem {
  enum class Type { kReasoning, kMessage, kCall };

  Type type;
  int index;
  std::string id;
  std::string call_id;
  std::string name;
  std::string text;  // For a call, its arguments.
  const char* status = "in_progress";

  // An item that has only just opened has no part yet.
  std::string ToJson(bool has_part = true) const;
  // The only content part of reasoning or of a message.
  std::string PartJson() const;
};

// Hears how the items grow. One item is open at a time.
class ItemListener {
 public:
  virtual ~ItemListener() = default;

  virtual void Opened(const OutputItem& item) = 0;
  virtual void Grew(const OutputItem& item, const std::string& delta) = 0;
  virtual void Closed(const OutputItem& item) = 0;
};

// Builds a response from the steps of its one choice. Not thread-safe.
class ResponseBuilder {
 public:
  // `listener` may be null, and must otherwise outlive this.
  explicit ResponseBuilder(std::shared_ptr<const ResponseHead> head,
                           ItemListener* listener = nullptr)
      : head_(std::move(head)), listener_(listener) {}

  void set_usage(const Usage& usage) { usage_ = usage; }
  void Add(const ChoiceStep& step);

  // "in_progress" until the last step, and then "completed" or "incomplete".
  const char* status() const { return status_; }
  std::string OutputJson() const;
  std::string ToJson() const { return ToJson(status_, "null"); }
  // `error` is JSON.
  std::string ToJson(std::string_view status, std::string_view error) const;

 private:
  // Closes the last item, and opens one after it.
  void Open(OutputItem::Type type, const ToolCallDelta& call = {});
  void Close(const char* status);
  void Append(OutputItem& item, const std::string& delta);
  void AddText(OutputItem::Type type, const std::string& delta);
  std::string UsageJson() const;

  const std::shared_ptr<const ResponseHead> head_;
  ItemListener* const listener_;
  std::vector<OutputItem> items_;
  std::vector<int> item_of_call_;
  const char* status_ = "in_progress";
  Usage usage_;
  int num_tokens_ = 0;
  int num_reasoning_tokens_ = 0;  // All up to the last that added reasoning.
};

}  // namespace kvrelay::http::responses
