#include "kernels/cuda/cuda_sampler.h"

#include <algorithm>
#include <vector>

#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {
namespace {

// In one launch: about one for each of a large device's processors.
constexpr int kMaxDraws = 128;
constexpr int kMinAdjustments = 1 << 16;

class CudaSampler final : public Sampler {
 public:
  CudaSampler(int vocab_size, const Stream& stream, Uploader& uploader)
      : vocab_size_(vocab_size), stream_(stream), uploader_(uploader) {
    orders_.reserve(kMaxDraws);
    adjustments_.reserve(max_adjustments_);
  }

  void Sample(Rows logits, std::span<const SampleRequest> draws,
              std::span<SampleResult> results) override {
    for (const SampleRequest& draw : draws) {
      const SamplingParams& params = *draw.params;
      const std::span<const Adjustment> changes = rules_.Of(params, draw.point, vocab_size_);
      if (orders_.size() == kMaxDraws || adjustments_.size() + changes.size() > max_adjustments_) {
        results = Flush(logits, results);
      }
      orders_.push_back({.row = draw.row,
                         .first_adjustment = static_cast<int32_t>(adjustments_.size()),
                         .num_adjustments = static_cast<int32_t>(changes.size()),
                         .num_logprobs = std::min(draw.num_logprobs.value_or(-1), vocab_size_),
                         .given = draw.given.value_or(-1),
                         .top_k = params.top_k,
                         .top_p = params.top_p,
                         .min_p = params.min_p,
                         .temperature = params.temperature,
                         .uniform = KeyedUniform(params, draw.point)});
      adjustments_.insert(adjustments_.end(), changes.begin(), changes.end());
    }
    if (!orders_.empty()) Flush(logits, results);
  }

 private:
  // Makes the draws that are ordered. Returns the results that are left to fill.
  std::span<SampleResult> Flush(Rows logits, std::span<SampleResult> results) {
    const int count = std::ssize(orders_);
    LaunchSampling(
        {logits,
         uploader_.Send<DrawOrder>(orders_, device_orders_.data<DrawOrder>()),
         uploader_.Send<Adjustment>(adjustments_, device_adjustments_.data<Adjustment>()),
         {scores_.data<float>(), count, vocab_size_, stride_},
         device_results_.data<DrawResult>()},
        stream_);
    stream_.Copy(results_.data(), device_results_.data(), count * sizeof(DrawResult),
                 cudaMemcpyDeviceToHost);
    stream_.Wait();
    for (int i = 0; i < count; ++i) {
      const DrawResult& result = results_.data<DrawResult>()[i];
      results[i] = {};
      if (result.drawn.token < 0) continue;
      results[i].token = result.drawn.token;
      if (const int num_top = orders_[i].num_logprobs; num_top >= 0) {
        results[i].logprobs = {result.drawn, {result.top, result.top + num_top}};
      }
    }
    orders_.clear();
    adjustments_.clear();
    return results.subspan(count);
  }

  const int vocab_size_;
  const Stream& stream_;
  Uploader& uploader_;
  const int64_t stride_ = RoundUp(vocab_size_, kAccessBytes);
  const size_t max_adjustments_ = std::max(vocab_size_, kMinAdjustments);

  Adjustments rules_;
  std::vector<DrawOrder> orders_;
  std::vector<Adjustment> adjustments_;
  const Memory device_orders_ = Memory::OnDevice(kMaxDraws * sizeof(DrawOrder), stream_);
  const Memory device_adjustments_ =
      Memory::OnDevice(max_adjustments_ * sizeof(Adjustment), stream_);
  const Memory scores_ = Memory::OnDevice(kMaxDraws * stride_ * sizeof(float), stream_);
  const Memory device_results_ = Memory::OnDevice(kMaxDraws * sizeof(DrawResult), stream_);
  const Memory results_ = Memory::Pinned(kMaxDraws * sizeof(DrawResult), stream_);
};

}  // namespace

std::unique_ptr<Sampler> CreateCudaSampler(int vocab_size, const Stream& stream,
                                           Uploader& uploader) {
  return std::make_unique<CudaSampler>(vocab_size, stream, uploader);
}

}  // namespace kvrelay::cuda
