#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <span>
#include <stop_token>
#include <string>
#include <variant>
#include <vector>

#include "common/base/caller.h"
#include "decode_service/serving/completion_batch.h"
#include "decode_service/serving/generator.h"
#include "decode_service/serving/interaction.h"
#include "decode_service/serving/prompt_encoder.h"

namespace kvrelay {

class Sessions;

// A reply that is not streamed is held until it is whole, so its size is limited.
enum class Delivery { kWhole, kStreamed };

struct EmbeddedTokens {
  std::vector<Token> tokens;
  EmbeddingRows rows;
};

// What callers can ask of the model. Thread-safe; calls block. See Serving for the threads.
class Inference {
 public:
  // Gets the updates of all prompts of a batch, like a GenerationSink.
  using BatchSink = std::function<void(int prompt, GenerationUpdate)>;

  // The arguments must outlive this. A batch may have up to `max_requests` prompts.
  Inference(const PromptEncoder& encoder, Generator& generator, Sessions& sessions,
            int max_requests)
      : encoder_(encoder),
        generator_(generator),
        sessions_(sessions),
        max_requests_(max_requests) {}

  // `sink` hears of exactly one outcome, whatever goes wrong. For a turn, this returns after that,
  // and an outcome of OK means that the session has the turn. For any other request, it returns as
  // soon as the engine has the request.
  void Generate(const Caller& caller, const GenerateRequest& request, Delivery delivery,
                GenerationSink sink, const std::stop_token& cancel) const;

  // Tokenises and validates a batch, so that a fault in any prompt is known before one starts.
  absl::StatusOr<CompletionBatch> PrepareBatch(const Caller& caller, const BatchRequest& request,
                                               Delivery delivery) const;
  // Returns as soon as the engine has the batch. If the engine refuses a prompt, that prompt gets
  // its outcome at once, and the later ones never start.
  void StartBatch(const CompletionBatch& batch, const BatchSink& sink,
                  const std::stop_token& cancel) const;

  // Generates while the caller may replace parts of the output. Returns when the caller has closed
  // its side of `channel` and has been sent everything.
  absl::Status Interact(const Caller& caller, const GenerateRequest& request,
                        InteractionChannel& channel, const std::stop_token& cancel) const;

  // The model's input embeddings for a text or for token ids. Fails if they would take more than
  // `max_bytes`.
  absl::StatusOr<EmbeddedTokens> Embed(std::variant<std::string, std::vector<Token>> input,
                                       int64_t max_bytes) const;

 private:
  absl::Status Validate(std::span<const Generation> generations, Delivery delivery) const;
  absl::Status Start(const Caller& caller, const GenerateRequest& request, Delivery delivery,
                     GenerationSink sink, const std::stop_token& cancel) const;
  absl::Status TakeTurn(const Caller& caller, const GenerateRequest& request, Delivery delivery,
                        GenerationSink& on_steps, const std::stop_token& cancel) const;

  const PromptEncoder& encoder_;
  Generator& generator_;
  Sessions& sessions_;
  const int max_requests_;
};

}  // namespace kvrelay
