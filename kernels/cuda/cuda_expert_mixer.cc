#include "kernels/cuda/cuda_expert_mixer.h"

#include <algorithm>
#include <deque>

#include "kernels/cuda/cuda_matrix.h"
#include "kernels/cuda/expert_launches.h"
#include "kernels/cuda/product_launches.h"

namespace kvrelay::cuda {
namespace {

// The host never learns which experts a row has chosen.
class CudaExpertMixer final : public ExpertMixer {
 public:
  CudaExpertMixer(const std::vector<ExpertLayer>& layers, const Stream& stream, Uploader& uploader)
      : layers_(layers), stream_(stream) {
    for (const ExpertLayer& layer : layers) {
      in_.push_back(Upload(layer.in, layer.in_bias, uploader));
      in_.back().is_interleaved = layer.is_interleaved;
      out_.push_back(Upload(layer.out, layer.out_bias, uploader));
    }
  }

  void Reserve(int num_rows) override {
    for (int index = 0; index < std::ssize(layers_); ++index) BuffersFor(index, num_rows);
  }

  void Mix(int index, Rows x, Rows scores, Rows out) override {
    if (x.num_rows == 0) return;
    const ExpertLayer& layer = layers_[index];
    const auto [choices, inputs, expanded, activated, results] = BuffersFor(index, x.num_rows);
    LaunchRouting(scores, layer.scales, choices, stream_);
    LaunchConversion(x, inputs, stream_);
    LaunchExpertProducts(choices, inputs, in_[index], expanded, stream_);
    LaunchActivation({layer.activation, expanded.Columns(0, layer.size()),
                      expanded.Columns(layer.size(), layer.size())},
                     activated, stream_);
    LaunchExpertProducts(choices, activated, out_[index], results, stream_);
    LaunchExpertSum(choices, results, out, stream_);
  }

 private:
  struct Buffers {
    ExpertChoices choices;
    Rows inputs;
    // These have a row for each choice.
    Rows expanded;
    Rows activated;
    Rows results;
  };

  ExpertMatrices Upload(std::span<const Matrix* const> matrices, Rows bias, Uploader& uploader) {
    if (matrices.empty()) return {};  // A dense layer.
    ExpertMatrices all{.bias = bias};
    for (const Matrix* matrix : matrices) {
      all.num_parts = std::max<int>(all.num_parts, matrix->parts().size());
    }
    std::vector<MatrixView> views;
    for (const Matrix* matrix : matrices) {
      const size_t end = views.size() + all.num_parts;
      if (matrix->parts().empty()) views.push_back(ViewOf(*matrix));
      for (const std::unique_ptr<Matrix>& part : matrix->parts()) views.push_back(ViewOf(*part));
      views.resize(end);
    }
    all.shape = views.front();
    all.has_slices =
        all.num_parts == 1 && std::ranges::all_of(views, [&](const MatrixView& view) {
          return HasSlices(view) && view.input_order == nullptr && view.dtype == all.shape.dtype &&
                 view.is_quantized == all.shape.is_quantized && view.encoding == all.shape.encoding;
        });
    all.views = uploader.Send<MatrixView>(views, views_.emplace_back(stream_));
    return all;
  }

  static Rows InputsOf(const ExpertMatrices& matrices, int num_rows, Scratch& scratch) {
    Rows inputs = InputsFor(matrices.shape, num_rows);
    if (!matrices.has_slices) inputs.dtype = DType::kF32;
    inputs.data = scratch.Get(num_rows * inputs.stride * SizeOf(inputs.dtype));
    return inputs;
  }

  // For products with `matrices`, which are empty in a dense layer.
  static Rows ResultsOf(std::span<const Matrix* const> matrices, int num_rows, Scratch& scratch) {
    if (matrices.empty()) return {};
    const int num_cols = matrices.front()->num_rows();
    const DType dtype = matrices.front()->output_type();
    return {scratch.Get(int64_t{num_rows} * num_cols * SizeOf(dtype)), num_rows, num_cols, num_cols,
            dtype};
  }

  Buffers BuffersFor(int index, int num_rows) {
    const ExpertLayer& layer = layers_[index];
    const Routing& routing = layer.routing;
    const int num_choices = num_rows * routing.num_active;
    return {{.routing = routing,
             .num_rows = num_rows,
             .experts = experts_.Get<int32_t>(num_choices),
             .weights = weights_.Get<float>(num_choices),
             .counts = counts_.Get<int32_t>(routing.num_experts),
             .lists = lists_.Get<int32_t>(int64_t{routing.num_experts} * num_rows)},
            InputsOf(in_[index], num_rows, inputs_),
            ResultsOf(layer.in, num_choices, expanded_),
            InputsOf(out_[index], num_choices, activated_),
            ResultsOf(layer.out, num_choices, results_)};
  }

  const std::vector<ExpertLayer> layers_;
  const Stream& stream_;
  std::vector<ExpertMatrices> in_;  // [layer]
  std::vector<ExpertMatrices> out_;
  std::deque<Scratch> views_;
  Scratch experts_{stream_};
  Scratch weights_{stream_};
  Scratch counts_{stream_};
  Scratch lists_{stream_};
  Scratch inputs_{stream_};
  Scratch expanded_{stream_};
  Scratch activated_{stream_};
  Scratch results_{stream_};
};

}  // namespace

std::unique_ptr<ExpertMixer> CreateCudaExpertMixer(const std::vector<ExpertLayer>& layers,
                                                   const Stream& stream, Uploader& uploader) {
  return std::make_unique<CudaExpertMixer>(layers, stream, uploader);
}

}  // namespace kvrelay::cuda
