#include "common/transfer/joint_handoff.h"

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "common/base/units.h"
#include "common/transfer/residual_stream.h"

namespace kvrelay {
namespace {

// Runs `call` for each index below `count`, all at once, and adds up the results' traffic. The
// first failure fires the calls' stop token, and becomes the status.
ImportResult RunTogether(int count, const std::stop_token& cancel,
                         absl::FunctionRef<ImportResult(int, const std::stop_token&)> call) {
  std::stop_source stop;
  const std::stop_callback forward(cancel, [&] { stop.request_stop(); });
  std::mutex mutex;
  ImportResult total;
  const auto run = [&](int index) {
    const ImportResult part = call(index, stop.get_token());
    const std::lock_guard lock(mutex);
    AddTraffic(part, total);
    total.status.Update(part.status);
    if (!part.status.ok()) stop.request_stop();
    if (index > 0) return;
    total.remote_queue = part.remote_queue;
    total.remote_compute = part.remote_compute;
  };
  {
    std::vector<std::jthread> threads;
    for (int index = 1; index < count; ++index) threads.emplace_back(run, index);
    run(0);
  }
  return total;
}

}  // namespace

void AddTraffic(const ImportResult& part, ImportResult& total) {
  total.size_bytes += part.size_bytes;
  total.uploaded_bytes += part.uploaded_bytes;
  total.has_other_numerics |= part.has_other_numerics && part.num_tokens > 0;
}

ImportResult RunPipeline(const KvImport& import, std::span<const RemoteStage> stages,
                         int step_tokens, const std::function<void(int)>& on_local_work) {
  const int num_stages = std::ssize(stages), end = std::ssize(import.tokens);
  std::vector<ResidualPipe> inputs(num_stages + 1);  // The first and the last stay empty.
  // The position up to which each stage has done its work. It is unset if none reached the stage.
  std::vector<std::optional<int>> done(num_stages);
  std::optional<int> first_shared;  // The first stage had the tokens before this one cached.
  TimePoint first_stage_end;

  const auto run_stage = [&](int index, const std::stop_token& stop) -> ImportResult {
    const RemoteStage& stage = stages[index];
    HandoffPart part{.positions = {import.first_position, end},
                     .offers_history = stage.offers_history || index > 0,
                     .stop = stop,
                     .layers = stage.layers,
                     .step_tokens = step_tokens};
    part.output = [&](Residuals residuals) {
      if (index == 0 && !first_shared) first_shared = residuals.tokens.begin;
      if (index + 1 < num_stages) return inputs[index + 1].Put(std::move(residuals));
      on_local_work(residuals.tokens.end);
      import.add_residuals(std::move(residuals));
    };
    ImportResult result;
    // A later stage takes no pages on its worker until there is work for it.
    const std::optional<int> start =
        index == 0 ? import.first_position : inputs[index].AwaitStart(stop);
    if (start) {
      part.positions.begin = *start;
      if (index > 0) part.input = &inputs[index];
      result = stage.fetch(part);
      done[index] = *start + result.num_tokens;
    }
    inputs[index + 1].Close();
    if (index == 0) first_stage_end = Clock::now();
    return result;
  };

  ImportResult total = RunTogether(num_stages, import.stop, run_stage);
  if (!stages.back().layers.has_last()) import.await_residuals();
  int num_whole = end;
  for (const std::optional<int>& each : done) {
    num_whole = std::min(num_whole, each.value_or(first_shared.value_or(end)));
  }
  total.num_tokens = num_whole - import.first_position;
  if (first_shared) total.remote_compute += Clock::now() - first_stage_end;
  return total;
}

ImportResult FetchInStreams(const KvImport& import, int end, std::span<const PartFetcher> streams) {
  const int first = import.first_position, count = std::ssize(streams);
  const int page_size = import.pages.store().geometry().page_size;
  // No two streams write to one page.
  const auto bound = [&](int index) {
    if (index == 0) return first;
    const int64_t even = first + int64_t{end - first} * index / count;
    return static_cast<int>(std::min<int64_t>(end, CeilDiv(even, page_size) * page_size));
  };
  std::vector<int> done(count);
  ImportResult total = RunTogether(count, import.stop, [&](int index, const std::stop_token& stop) {
    const ImportResult part =
        streams[index]({.positions = {bound(index), bound(index + 1)}, .stop = stop});
    done[index] = bound(index) + part.num_tokens;
    return part;
  });
  int index = 0;
  while (index + 1 < count && done[index] == bound(index + 1)) ++index;
  total.num_tokens = done[index] - first;
  return total;
}

}  // namespace kvrelay
