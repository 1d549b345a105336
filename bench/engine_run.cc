#include "bench/engine_run.h"

#include <random>
#include <stop_token>
#include <utility>
#include <vector>

#include "common/base/clock.h"
#include "common/base/random.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

// Each choice of this request pauses after every token, until that token is confirmed.
Request LockstepRequest(const Workload& workload, int vocab_size) {
  std::mt19937_64 random(RandomBits());
  std::vector<Token> prompt(workload.num_prompt_tokens);
  for (Token& token : prompt) token = static_cast<Token>(random() % vocab_size);
  GenerateTask task{.sampling = {.temperature = 0},
                    .stop = {.max_tokens = workload.num_new_tokens + 1},
                    .needs_confirmation = true,
                    .max_unconfirmed_tokens = 1};
  if (workload.is_forked) {
    task.num_choices = workload.batch_size;
    task.sampling = {.top_k = 8};  // Greedy forks would all be the same sequence.
  }
  return {.input = {std::move(prompt)}, .task = std::move(task)};
}

}  // namespace

absl::StatusOr<Rates> RunWorkload(Engine& engine, const Workload& workload) {
  std::vector<std::pair<RequestHandle, int>> unconfirmed;  // Each is a request and a choice.
  absl::Status status;
  const auto sink = [&](const RequestUpdate& update) {
    for (const OutputToken& token : update.tokens) {
      unconfirmed.emplace_back(update.handle, token.choice);
    }
    if (update.outcome) status.Update(*update.outcome);
  };
  std::stop_source cancel;
  for (int i = 0; i < workload.num_prompts(); ++i) {
    Request request = LockstepRequest(workload, engine.limits().vocab_size);
    status.Update(engine.Submit(std::move(request), sink, cancel.get_token()).status());
  }

  const TimePoint start = Clock::now();
  TimePoint prefilled, decoded;
  for (int step = 0; step <= workload.num_new_tokens && status.ok(); ++step) {
    while (std::ssize(unconfirmed) < workload.batch_size && status.ok()) {
      if (!engine.Step()) status = absl::ResourceExhaustedError("the KV pool is too small");
    }
    decoded = Clock::now();
    if (step == 0) prefilled = decoded;
    for (const auto& [handle, choice] : unconfirmed) engine.Confirm(handle, choice, step + 1);
    unconfirmed.clear();
  }
  if (!status.ok()) cancel.request_stop();
  while (engine.Step()) {
  }
  KVRELAY_RETURN_IF_ERROR(status);

  const double num_prompts = workload.num_prompts(), batch_size = workload.batch_size;
  return Rates{num_prompts * workload.num_prompt_tokens / ToSeconds(prefilled - start),
               batch_size * workload.num_new_tokens / ToSeconds(decoded - prefilled)};
}

}  // namespace kvrelay
