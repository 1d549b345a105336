// Answers that the worker keeps, so that a later request can continue one by its id.
//
// A stored response is a session that never changes. It holds the tokens and the KV of its prompt
// and its answer, and two texts of its protocol's choosing. A continuation brings its whole chat,
// and so gets the very tokens that it would without the store. It shares its parent's pages as far
// as the two agree.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <stop_token>
#include <string>
#include <string_view>

#include "common/base/caller.h"
#include "decode_service/serving/generator.h"
#include "decode_service/serving/inference.h"
#include "decode_service/serving/prompt_encoder.h"
#include "decode_service/sessions/sessions.h"

namespace kvrelay {

// An id that depends only on `origin`, so that a stream which resumes elsewhere keeps its own.
std::string ResponseIdOf(std::string_view origin);

// Thread-safe; calls block.
class StoredResponses {
 public:
  // What one generation takes from the store, and what it leaves there.
  struct Options {
    SessionPtr parent;  // May be null.
    std::string id;     // Empty if the answer is not to be stored.
    // Whether an earlier try may have stored this id, on any worker. The answer then replaces it.
    bool may_exist = false;
  };

  // The arguments must outlive this.
  StoredResponses(const PromptEncoder& encoder, Generator& generator, Sessions& sessions)
      : encoder_(encoder), generator_(generator), sessions_(sessions) {}

  bool is_enabled() const { return sessions_.table().response_limits().max_count > 0; }
  // Fails if a response of this size could not be stored.
  absl::Status CheckSize(int64_t size_bytes) const;

  // Both fail with NOT_FOUND unless this worker or a peer has the response for the caller.
  absl::StatusOr<SessionPtr> Find(const Caller& caller, const std::string& id,
                                  const std::stop_token& cancel) const;
  absl::Status Delete(const Caller& caller, const std::string& id,
                      const std::stop_token& cancel) const;

  // Generates one choice for a request without a session, and returns the outcome. `on_steps` gets
  // every update but that. After the last of them, `describe` is asked what to store. A request
  // that fails or is cancelled stores nothing.
  absl::Status Generate(const Caller& caller, const GenerateRequest& request, Delivery delivery,
                        const Options& options, GenerationSink on_steps,
                        absl::FunctionRef<ResponseTexts()> describe,
                        const std::stop_token& cancel) const;

 private:
  const PromptEncoder& encoder_;
  Generator& generator_;
  Sessions& sessions_;
};

}  // namespace kvrelay
