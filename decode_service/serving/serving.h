// All that a decode worker does for its clients, in terms that belong to no protocol. The adapters
// in grpc/ and http/ convert a call, run it here, and convert what comes back.
//
// There is one style of concurrency. Every operation is a plain function that may block, and an
// adapter runs it on one of the thread pools below. Generated output arrives in a sink, which the
// Generator's output thread calls.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "common/base/work_queue.h"
#include "decode_service/serving/generator.h"
#include "decode_service/serving/inference.h"
#include "decode_service/serving/prompt_encoder.h"
#include "decode_service/serving/session_api.h"
#include "decode_service/serving/stored_responses.h"

namespace kvrelay {

// Thread-safe. The destructor waits for every call that is running.
class Serving {
 public:
  // `generator`, `sessions` and `directory` must outlive this. `max_requests` is the number of
  // requests that the engine takes from one tenant.
  Serving(std::shared_ptr<const PromptEncoder> encoder, Generator& generator, Sessions& sessions,
          SessionDirectory& directory, int max_requests)
      : encoder_(std::move(encoder)),
        generator_(generator),
        inference_(*encoder_, generator, sessions, max_requests),
        sessions_(*encoder_, generator, sessions, directory),
        responses_(*encoder_, generator, sessions),
        text_threads_(kNumTextThreads, max_requests),
        session_threads_(max_requests + kNumSpareThreads, /*max_waiting=*/0),
        response_threads_(max_requests + kNumSpareThreads, /*max_waiting=*/0),
        interaction_threads_(max_requests + kNumSpareThreads, /*max_waiting=*/0) {}

  const Inference& inference() const { return inference_; }
  const SessionApi& sessions() const { return sessions_; }
  const StoredResponses& responses() const { return responses_; }
  // Tokenises and detokenises. It is shared because a reply may be formatted after this has gone.
  const std::shared_ptr<const PromptEncoder>& encoder() const { return encoder_; }
  const Generator& generator() const { return generator_; }

  // A few threads for the calls that only compute, such as tokenising a prompt.
  WorkQueue& text_threads() { return text_threads_; }
  // A thread for each call that waits for the engine, the disk or a peer.
  WorkQueue& session_threads() { return session_threads_; }
  // A thread for each response that is being made. Those must not crowd out calls on sessions.
  WorkQueue& response_threads() { return response_threads_; }
  // A thread for each interaction. They have their own pool, since they may idle for long.
  WorkQueue& interaction_threads() { return interaction_threads_; }

  // The calls for which a pool had no room.
  int64_t num_refused() const {
    return text_threads_.num_refused() + session_threads_.num_refused() +
           response_threads_.num_refused() + interaction_threads_.num_refused();
  }

 private:
  static constexpr int kNumTextThreads = 4;
  // A thread outlives its reply for a moment, and short calls should pass when the engine is full.
  static constexpr int kNumSpareThreads = 8;

  const std::shared_ptr<const PromptEncoder> encoder_;
  const Generator& generator_;
  const Inference inference_;
  const SessionApi sessions_;
  const StoredResponses responses_;
  // The pools come last, since their tasks use all of the above.
  WorkQueue text_threads_;
  WorkQueue session_threads_;
  WorkQueue response_threads_;
  WorkQueue interaction_threads_;
};

}  // namespace kvrelay
