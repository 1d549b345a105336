#include "kernels/cuda/cuda_sampler.h"

#include <algorithm>
#include <vector>

#include "kernels/cuda/launches.h"

namespace kvrelay::cuda {
namespace {

// The requests in one launch: about one for each multiprocessor of a large device.
constexpr int kMaxRequests = 128;
constexpr int kMinAdjustments = 1 << 16;

class CudaSampler final : public Sampler {
 public:
  CudaSampler(int vocab_size, const Stream& stream, Uploader& uploader)
      : vocab_size_(vocab_size), stream_(stream), uploader_(uploader) {
    pending_.reserve(kMaxRequests);
    adjustments_.reserve(max_adjustments_);
    masks_.reserve(kMaxRequests * num_mask_words_);
    nums_logprobs_.reserve(kMaxStarted);
  }

  void Sample(Rows logits, std::span<const SampleRequest> requests,
              std::span<SampleResult> results) override {
    for (size_t first = 0; first < requests.size(); first += kMaxStarted) {
      const size_t count = std::min(kMaxStarted, requests.size() - first);
      Start(logits, requests.subspan(first, count), results.subspan(first, count));
      stream_.Wait();  // This spins, and so returns sooner than a wait for the event.
      ReadResults();
    }
  }

  const int32_t* Start(Rows logits, std::span<const SampleRequest> requests,
                       std::span<SampleResult> results) override {
    started_ = results;
    nums_logprobs_.clear();
    for (const SampleRequest& request : requests) {
      const SamplingParams& params = *request.params;
      const std::span<const Adjustment> changes = rules_.Of(params, request.point, vocab_size_);
      if (pending_.size() == kMaxRequests ||
          adjustments_.size() + changes.size() > max_adjustments_) {
        Flush(logits);
      }
      const std::span<const uint32_t> mask = request.point.allowed;
      pending_.push_back(
          {.row = request.row,
           .first_adjustment = static_cast<int32_t>(adjustments_.size()),
           .num_adjustments = static_cast<int32_t>(changes.size()),
           .first_mask_word = mask.empty() ? -1 : static_cast<int32_t>(masks_.size()),
           .num_logprobs = std::min(request.num_logprobs.value_or(-1), vocab_size_),
           .given = request.given.value_or(-1),
           .top_k = params.top_k,
           .top_p = params.top_p,
           .min_p = params.min_p,
           .temperature = params.temperature,
           .uniform = KeyedUniform(params, request.point)});
      adjustments_.insert(adjustments_.end(), changes.begin(), changes.end());
      if (!mask.empty()) masks_.insert(masks_.end(), mask.data(), mask.data() + num_mask_words_);
    }
    if (!pending_.empty()) Flush(logits);
    stream_.Copy(results_.data(), device_results_.data(),
                 std::ssize(requests) * sizeof(DeviceSampleResult), cudaMemcpyDeviceToHost);
    downloaded_.Record(stream_);
    return tokens_.data<int32_t>();
  }

  void Finish() override {
    downloaded_.Wait();
    ReadResults();
  }

 private:
  void ReadResults() {
    for (size_t i = 0; i < started_.size(); ++i) {
      const DeviceSampleResult& result = results_.data<DeviceSampleResult>()[i];
      started_[i] = {};
      if (result.sampled.token < 0) continue;
      started_[i].token = result.sampled.token;
      if (const int num_top = nums_logprobs_[i]; num_top >= 0) {
        started_[i].logprobs = {result.sampled, {result.top, result.top + num_top}};
      }
    }
  }

  // Launches the pending requests.
  void Flush(Rows logits) {
    const size_t first = nums_logprobs_.size();
    LaunchSampling(
        {logits,
         uploader_.Send<DeviceSampleRequest>(pending_,
                                             device_requests_.data<DeviceSampleRequest>()),
         uploader_.Send<Adjustment>(adjustments_, device_adjustments_.data<Adjustment>()),
         uploader_.Send<uint32_t>(masks_, device_masks_.data<uint32_t>()),
         {scores_.data<float>(), static_cast<int>(pending_.size()), vocab_size_, stride_},
         device_results_.data<DeviceSampleResult>() + first,
         tokens_.data<int32_t>() + first},
        stream_);
    for (const DeviceSampleRequest& request : pending_)
      nums_logprobs_.push_back(request.num_logprobs);
    pending_.clear();
    adjustments_.clear();
    masks_.clear();
  }

  const int vocab_size_;
  const Stream& stream_;
  Uploader& uploader_;
  const int64_t stride_ = RoundUp(vocab_size_, kAccessBytes);
  const size_t max_adjustments_ = std::max(vocab_size_, kMinAdjustments);
  const size_t num_mask_words_ = NumMaskWords(vocab_size_);

  Adjustments rules_;
  std::vector<DeviceSampleRequest> pending_;
  std::vector<Adjustment> adjustments_;
  std::vector<uint32_t> masks_;
  std::span<SampleResult> started_;
  std::vector<int> nums_logprobs_;  // Of the requests launched since Start().
  const Memory device_requests_ =
      Memory::OnDevice(kMaxRequests * sizeof(DeviceSampleRequest), stream_);
  const Memory device_adjustments_ =
      Memory::OnDevice(max_adjustments_ * sizeof(Adjustment), stream_);
  const Memory device_masks_ =
      Memory::OnDevice(kMaxRequests * num_mask_words_ * sizeof(uint32_t), stream_);
  const Memory scores_ = Memory::OnDevice(kMaxRequests * stride_ * sizeof(float), stream_);
  const Memory device_results_ =
      Memory::OnDevice(kMaxStarted * sizeof(DeviceSampleResult), stream_);
  const Memory tokens_ = Memory::OnDevice(kMaxStarted * sizeof(int32_t), stream_);
  const Memory results_ = Memory::Pinned(device_results_.size_bytes(), stream_);
  const Event downloaded_;  // After the memory, whose allocation selects the device.
};

}  // namespace

std::unique_ptr<Sampler> CreateCudaSampler(int vocab_size, const Stream& stream,
                                           Uploader& uploader) {
  return std::make_unique<CudaSampler>(vocab_size, stream, uploader);
}

}  // namespace kvrelay::cuda
