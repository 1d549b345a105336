// A reply in Anthropic's format: a message, the events that add up to it, or an error.
#pragma once

#include <memory>
#include <string>

#include "decode_service/http/writers.h"

namespace kvrelay::http::anthropic {

// All that a reply is made from, besides the output.
struct MessageSettings {
  std::string id;
  std::string model;
  int max_tokens = 0;
  bool has_stop_sequences = false;  // Otherwise a stop string is the model's own.
  bool omits_thinking = false;
};

std::unique_ptr<BodyWriter> MakeBodyWriter(MessageSettings settings);
std::unique_ptr<EventWriter> MakeEventWriter(MessageSettings settings);

// The code of a failure at which Anthropic's SDKs send the request again without its `thread`.
// Their tool runner asks for a thread by default.
inline constexpr char kThreadUnsupported[] = "thread_unsupported_request";

// An ErrorShape.
std::string AnthropicError(const HttpFailure& failure);

}  // namespace kvrelay::http::anthropic
