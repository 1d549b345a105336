#include "kernels/cuda/graph.h"

namespace kvrelay::cuda {
namespace {

class CudaGraph final : public Graph {
 public:
  CudaGraph(const Stream& stream, cudaGraph_t graph) : stream_(stream) {
    KVRELAY_CUDA(cudaGraphInstantiateWithFlags(&ready_, graph, 0));
  }
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;
  ~CudaGraph() override { cudaGraphExecDestroy(ready_); }

  void Replay() override { KVRELAY_CUDA(cudaGraphLaunch(ready_, stream_.get())); }

 private:
  const Stream& stream_;
  cudaGraphExec_t ready_ = nullptr;
};

}  // namespace

std::unique_ptr<Graph> CaptureGraph(const Stream& stream, const std::function<void()>& issue) {
  // In this mode, the threads of transfers may go on calling what a capture forbids.
  KVRELAY_CUDA(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
  std::exception_ptr failure;
  try {
    issue();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(stream.get(), &graph);
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
  if (failure) {
    cudaGetLastError();  // or the first launch after this would report the failed capture
    std::rethrow_exception(failure);
  }
  Check(ended, "cudaStreamEndCapture");
  return std::make_unique<CudaGraph>(stream, graph);
}

}  // namespace kvrelay::cuda
