#pragma once

#include <algorithm>
#include <functional>
#include <future>
#include <stop_token>
#include <utility>
#include <variant>

#include "common/base/status.h"
#include "common/engine/engine.h"
#include "common/engine/validate.h"

namespace kvrelay::test {

// Does for a running engine what the serving layer does: validates the request, limits its output
// to the room that there is, and waits. Returns the last update, or its error.
inline absl::StatusOr<RequestUpdate> RunRequest(
    Engine& engine, Request request, const std::function<void(const OutputToken&)>& on_token,
    std::stop_token cancel = {}) {
  KVRELAY_RETURN_IF_ERROR(ValidateRequest(request, engine.limits(), engine.model_info()));
  if (auto* const task = std::get_if<GenerateTask>(&request.task)) {
    task->stop.max_tokens = std::min(task->stop.max_tokens,
                                     RoomForOutput(request, engine.limits(), engine.model_info()));
  }
  std::promise<RequestUpdate> promise;
  std::future<RequestUpdate> future = promise.get_future();
  auto sink = [&on_token, promise = std::move(promise)](const RequestUpdate& update) mutable {
    std::ranges::for_each(update.tokens, on_token);
    if (update.outcome) promise.set_value(update);
  };
  KVRELAY_RETURN_IF_ERROR(
      engine.Submit(std::move(request), std::move(sink), std::move(cancel)).status());
  RequestUpdate last = future.get();
  KVRELAY_RETURN_IF_ERROR(*last.outcome);
  return last;
}

inline GenerateTask Greedy(int num_tokens) {
  return {.sampling = {.temperature = 0}, .stop = {.max_tokens = num_tokens}};
}

}  // namespace kvrelay::test
