// A generation into whose output the caller can inject tokens of its own, such as a tool's result.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "common/base/caller.h"
#include "decode_service/serving/generate_request.h"

namespace kvrelay {

class Generator;
class PromptEncoder;
class Sessions;

// Replaces the output from some place on with `text` and then `tokens`.
struct Injection {
  // The part of the output that stays, in tokens or in bytes of its text. One must be set.
  std::optional<int> token_position;
  std::optional<int> text_offset;
  std::string text;
  std::vector<Token> tokens;
};

// The answer to an injection. The caller cuts the output that it has to the first two fields, and
// appends the other two.
struct Injected {
  int token_position = 0;
  int text_offset = 0;
  std::vector<Token> tokens;
  std::string text;
};

// The connection to an interaction's caller. All methods but Wake() are called on one thread. They
// block, and fail if the caller is gone or stays silent for too long.
class InteractionChannel {
 public:
  virtual ~InteractionChannel() = default;

  // Returns true when Read() will not block, and false after a Wake().
  virtual absl::StatusOr<bool> AwaitReadOrWake() = 0;
  virtual absl::Status AwaitWake() = 0;
  virtual void Wake() = 0;

  // Returns nullopt once the caller has closed its side.
  virtual absl::StatusOr<std::optional<Injection>> Read() = 0;
  virtual absl::Status Write(const GenerationUpdate& update) = 0;
  virtual absl::Status Write(const Injected& injected) = 0;
};

// The body of Inference::Interact().
absl::Status RunInteraction(const PromptEncoder& encoder, Generator& generator, Sessions& sessions,
                            const Caller& caller, const GenerateRequest& request,
                            InteractionChannel& channel, const std::stop_token& cancel);

}  // namespace kvrelay
