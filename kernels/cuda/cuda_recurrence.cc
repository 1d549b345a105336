#include "kernels/cuda/cuda_recurrence.h"

#include <algorithm>
#include <array>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/cuda/cuda_state_store.h"
#include "kernels/cuda/recurrence_launches.h"

namespace kvrelay::cuda {
namespace {

// Follows the convolution's inputs through the runs of a pass. With its result every row can be
// convolved at once, before any state changes.
class InputTracer {
 public:
  explicit InputTracer(int num_past) : num_past_(num_past) {}

  // Returns RecurrenceView::past_inputs, which is valid until the next call.
  std::span<const ConvInput> Trace(const StateBatch& batch, int num_rows) {
    of_rows_.resize(num_rows * num_past_);
    of_runs_.resize(batch.runs.size() * num_past_);
    for (size_t s = 0; s + 1 < batch.run_indptr.size(); ++s) {
      for (int r = batch.run_indptr[s]; r < batch.run_indptr[s + 1]; ++r) {
        TraceRun(batch.runs, batch.run_indptr[s], r);
      }
    }
    return of_rows_;
  }

 private:
  std::span<ConvInput> WindowAfter(int run) {
    return std::span(of_runs_).subspan(run * num_past_, num_past_);
  }

  // The sequence's runs start at `first`.
  void TraceRun(std::span<const StateRun> runs, int first, int index) {
    if (num_past_ == 0) return;
    const StateRun& run = runs[index];
    const std::span<ConvInput> window = WindowAfter(index);
    int writer = index - 1;
    while (writer >= first && runs[writer].to != run.from) --writer;
    for (int i = 0; i < std::ssize(window); ++i) {
      window[i] = run.from == kNoState ? ConvInput{} : ConvInput{run.from, i};
      if (writer >= first) window[i] = WindowAfter(writer)[i];
    }
    for (int row = run.first_row; row < run.first_row + run.num_rows; ++row) {
      std::ranges::copy(window, &of_rows_[row * num_past_]);
      std::shift_left(window.begin(), window.end(), 1);
      window.back() = {kNoState, row};
    }
  }

  const size_t num_past_;
  std::vector<ConvInput> of_rows_;  // [row][num_past], before each row
  std::vector<ConvInput> of_runs_;  // [run][num_past], after each run
};

// In a graph, the kernels' arguments depend only on the number of rows. Everything else is in lists
// on the device.
class CudaRecurrence final : public Recurrence {
 public:
  CudaRecurrence(const RecurrentShape& shape, const Stream& stream, Uploader& uploader)
      : stream_(stream),
        uploader_(uploader),
        tracer_(shape.num_conv_rows),
        view_{shape, TokenLayout(shape)} {}

  void Reserve(const PassLimits& limits) override {
    const int64_t num_rows = limits.num_rows, num_sequences = limits.num_sequences;
    device_sequences_.Fix<int32_t>(num_sequences + 2);
    device_runs_.Fix<StateRun>(num_rows + StateBatch::kMaxEmptyRuns * num_sequences);
    device_inputs_.Fix<ConvInput>(num_rows * view_.shape.num_conv_rows);
    tokens_.Fix<float>(num_rows * view_.layout.num_floats);
  }

  void Plan(const StateBatch& batch, KvStore& states) override {
    store_ = &static_cast<const CudaStateStore&>(states);
    int num_rows = 0;
    for (const StateRun& run : batch.runs) {
      store_->Require(std::array{run.from == kNoState ? run.to : run.from, run.to});
      num_rows += run.num_rows;
    }
    store_->MakeWait(stream_);
    while (std::ssize(stored_) < states.geometry().num_layers) stored_.emplace_back();

    sequences_.assign(1, static_cast<int32_t>(batch.run_indptr.size()) - 1);
    sequences_.insert(sequences_.end(), batch.run_indptr.begin(), batch.run_indptr.end());
    view_.num_sequences = uploader_.Send<int32_t>(sequences_, device_sequences_);
    view_.run_indptr = view_.num_sequences + 1;
    view_.runs = uploader_.Send(batch.runs, device_runs_);
    view_.past_inputs = uploader_.Send(tracer_.Trace(batch, num_rows), device_inputs_);
    view_.tokens = tokens_.Get<float>(int64_t{num_rows} * view_.layout.num_floats);
    view_.state_stride = store_->state_bytes() / int64_t{sizeof(float)};
  }

  void Run(int layer, const RecurrentWeights& weights, Rows channels, Rows gates,
           Rows out) override {
    view_.states = reinterpret_cast<float*>(store_->AddressOf(0, layer));
    view_.weights = weights;
    view_.channels = channels;
    view_.gates = gates;
    view_.out = out;
    // A graph must be ready for every row to be a sequence of its own.
    const bool is_capturing = stream_.is_capturing();
    LaunchConvolution(view_, stream_);
    LaunchDeltaRule(view_, std::max(1, is_capturing ? out.num_rows : sequences_.front()), stream_);
    if (!is_capturing) stored_[layer].Record(stream_);
  }

  void AwaitStored(int layer) override { stored_[layer].Wait(); }

 private:
  const Stream& stream_;
  Uploader& uploader_;
  InputTracer tracer_;
  std::deque<Event> stored_;  // [num_layers]
  Scratch device_sequences_{stream_};
  Scratch device_runs_{stream_};
  Scratch device_inputs_{stream_};
  Scratch tokens_{stream_};

  // The latest plan.
  const CudaStateStore* store_ = nullptr;
  std::vector<int32_t> sequences_;  // Their number, followed by StateBatch::run_indptr.
  RecurrenceView view_;
};

}  // namespace

std::unique_ptr<Recurrence> CreateCudaRecurrence(const RecurrentShape& shape, const Stream& stream,
                                                 Uploader& uploader) {
  if (shape.key_dim > kMaxKeyDim) {
    throw std::runtime_error("recurrent layers with keys of " + std::to_string(shape.key_dim) +
                             " are too large for the CUDA back end; use --device cpu");
  }
  return std::make_unique<CudaRecurrence>(shape, stream, uploader);
}

}  // namespace kvrelay::cuda
