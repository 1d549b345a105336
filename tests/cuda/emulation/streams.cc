// The CUDA runtime's streams, events and graphs.
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "tests/cuda/emulation/device.h"

namespace kvrelay::emulation {
namespace {

using Work = std::vector<std::function<bool()>>;

struct Queue {
  std::deque<std::function<bool()>> attempts;
  uint64_t num_queued = 0;
  uint64_t num_done = 0;
  bool is_running = false;
};

// The work that a queue had been given at some moment.
struct Mark {
  std::shared_ptr<Queue> queue;
  uint64_t count = 0;

  static Mark EndOf(const std::shared_ptr<Queue>& queue) { return {queue, queue->num_queued}; }

  bool TryToReach() const {
    const auto lock = Lock();
    if (!queue || queue->num_done >= count) return true;
    if (std::exchange(queue->is_running, true)) return false;
    const MemoryAccess access;
    for (; queue->num_done < count && queue->attempts.front()(); ++queue->num_done) {
      queue->attempts.pop_front();
    }
    queue->is_running = false;
    return queue->num_done >= count;
  }

  // Waits for ever if need be, as a real stream does.
  void Reach() const {
    while (!TryToReach()) std::this_thread::sleep_for(std::chrono::microseconds(200));
    const auto lock = Lock();
    counts.num_drains += queue && queue->attempts.empty();
  }
};

std::set<std::shared_ptr<Queue>>& Queues() {
  static auto* const queues = new std::set<std::shared_ptr<Queue>>;
  return *queues;
}

thread_local bool is_capturing = false;

void ForbidInCapture(const char* what) {
  if (is_capturing) Fail(std::string(what) + " during the capture of a graph");
}

}  // namespace
}  // namespace kvrelay::emulation

using namespace kvrelay::emulation;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(readability-identifier-naming)

struct CUstream_st {
  int device = CurrentDevice();
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  std::optional<Work> captured;
};

struct CUevent_st {
  int device = CurrentDevice();
  Mark mark;
  bool was_asked = false;
};

struct CUgraph_st {
  Work work;
};

struct CUgraphExec_st {
  std::shared_ptr<const Work> work;
};

// NOLINTEND(readability-identifier-naming)

namespace kvrelay::emulation {

void Enqueue(cudaStream_t stream, std::function<void()> work) {
  EnqueueKernelAttempts(stream, [work = std::move(work)] {
    work();
    return true;
  });
}

void EnqueueKernelAttempts(cudaStream_t stream, std::function<bool()> attempt) {
  const auto lock = Lock();
  if (stream != nullptr && stream->captured) {
    if (HasFault("launch")) last_error = cudaErrorStreamCaptureUnsupported;
    return stream->captured->push_back(std::move(attempt));
  }
  EnqueueAttempts(stream, [attempt = std::move(attempt)] {
    const bool is_done = attempt();
    counts.num_kernels_run += is_done;
    return is_done;
  });
}

void Advance(cudaStream_t stream) { Mark::EndOf(stream->queue).TryToReach(); }

void EnqueueAttempts(cudaStream_t stream, std::function<bool()> attempt) {
  const auto lock = Lock();
  if (stream == nullptr) Fail("work was given to the default stream");
  if (stream->device != CurrentDevice()) Fail("work was given to another device's stream");
  if (stream->captured) Fail("a graph holds more than kernels");
  stream->queue->attempts.push_back(std::move(attempt));
  ++stream->queue->num_queued;
}

void SynchronizeAll() {
  ForbidInCapture("memory was freed");
  std::vector<Mark> ends;
  {
    const auto lock = Lock();
    for (const auto& queue : Queues()) ends.push_back(Mark::EndOf(queue));
  }
  for (const Mark& end : ends) end.Reach();
}

}  // namespace kvrelay::emulation

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking) Fail("a stream would wait for the default stream");
  const auto lock = Lock();
  *stream = new CUstream_st;
  Queues().insert((*stream)->queue);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ForbidInCapture("a stream was awaited");
  auto lock = Lock();
  const Mark end = Mark::EndOf(stream->queue);
  lock.unlock();
  end.Reach();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto lock = Lock();
  Queues().erase(stream->queue);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const auto lock = Lock();
  EnqueueAttempts(stream, [mark = event->mark] { return mark.TryToReach(); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ForbidInCapture("an event was recorded");
  const auto lock = Lock();
  if (event->device != stream->device) Fail("an event was recorded on another device's stream");
  event->mark = Mark::EndOf(stream->queue);
  event->was_asked = false;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = Lock();
  const bool is_too_soon = event->mark.queue && !std::exchange(event->was_asked, true);
  return !is_too_soon && event->mark.TryToReach() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ForbidInCapture("an event was awaited");
  auto lock = Lock();
  const Mark mark = event->mark;
  lock.unlock();
  mark.Reach();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (mode != cudaStreamCaptureModeThreadLocal) Fail("a capture would hold up other threads");
  const auto lock = Lock();
  stream->captured.emplace();
  is_capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto lock = Lock();
  *status = stream->captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto lock = Lock();
  Work work = std::exchange(stream->captured, std::nullopt).value();
  is_capturing = false;
  *graph = nullptr;
  if (HasFault("launch") || HasFault("end")) return last_error = cudaErrorStreamCaptureInvalidated;
  *graph = new CUgraph_st{std::move(work)};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  if (HasFault("instantiation") || (HasFault("instantiation_on_1") && CurrentDevice() == 1))
    return last_error = cudaErrorMemoryAllocation;
  *ready = new CUgraphExec_st{std::make_shared<Work>(graph->work)};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  EnqueueAttempts(stream, [work = ready->work, next = size_t{0}]() mutable {
    for (; next < work->size(); ++next) {
      if (!(*work)[next]()) return false;
    }
    ++counts.num_graph_launches;
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  delete ready;
  return cudaSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
