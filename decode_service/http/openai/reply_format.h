#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "decode_service/serving/completion_batch.h"

namespace kvrelay::http::openai {

// The shape of the reply that a request asks for.
struct ReplyFormat {
  bool is_chat = false;
  bool streams = false;
  bool streams_usage = false;         // In a chunk of its own, at the end.
  bool streams_usage_always = false;  // In every chunk too.
  bool includes_reasoning = true;
  bool may_call = false;  // Whether the answer may have tool calls.
};

// All that a reply is made from, besides the output.
struct Completion {
  ReplyFormat format;
  CompletionBatch batch;
  std::string model;    // The name that the model is served under.
  int64_t created = 0;  // In seconds since 1970.
  std::shared_ptr<const PromptEncoder> encoder;

  const std::string& id() const { return batch.generations.front().request.id; }
};

}  // namespace kvrelay::http::openai
