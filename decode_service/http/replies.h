#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "decode_service/http/call_plan.h"
#include "decode_service/http/writers.h"

namespace kvrelay::http {

// Turns the updates of a call's generations into the body of its answer, by way of a protocol's
// writer. Output is held in a compact form, and becomes JSON only as it is read. Not thread-safe.
class Replies {
 public:
  virtual ~Replies() = default;

  // Takes an update of the prompt with this index. The update must not be a failure. Fails if more
  // output is then held than the limits allow.
  virtual absl::Status Add(int prompt, GenerationUpdate update) = 0;

  // The next `size_bytes` or so of the body. Empty if that has to wait for an update.
  virtual absl::StatusOr<std::string> Read(size_t size_bytes) = 0;

  // Whether every generation has ended, and the whole body has been read.
  virtual bool is_complete() const = 0;

  // The bytes that end a body which has begun, once all that came before has been read.
  virtual std::string Fail(const HttpFailure& failure) = 0;
};

// `plan` must outlive the result of each.
std::unique_ptr<Replies> MakeWholeReply(const CallPlan& plan, std::unique_ptr<BodyWriter> writer);
std::unique_ptr<Replies> MakeEventStream(const CallPlan& plan, std::unique_ptr<EventWriter> writer);

// About the memory that the update's steps take.
size_t HeldBytes(const GenerationUpdate& update);

}  // namespace kvrelay::http
