#pragma once

#include <absl/status/status.h>

#include <memory>
#include <string>

#include "decode_service/http/reply_format.h"

namespace kvrelay::openai {

// Turns the updates of a completion's generations into the body of its answer. Output is held in
// a compact form, and becomes JSON only as it is read. Not thread-safe.
class Replies {
 public:
  // Makes server-sent events if the completion streams, and one JSON object if not. `completion`
  // and `tokenizer` must outlive the result.
  static std::unique_ptr<Replies> Create(const Completion& completion, const Tokenizer& tokenizer);

  virtual ~Replies() = default;

  // Takes an update of the prompt with this index. The update must not be a failure. Fails if more
  // output is then held than the limits allow.
  virtual absl::Status Add(int prompt, GenerationUpdate update) = 0;

  // The next `size_bytes` or so of the body. Empty if that has to wait for an update.
  virtual std::string Read(size_t size_bytes) = 0;

  // Whether every generation has ended, and the whole body has been read.
  virtual bool is_complete() const = 0;
};

}  // namespace kvrelay::openai
