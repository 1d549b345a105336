#include "kernels/cuda/cuda_expert_mixer.h"

#include "kernels/cuda/cuda_matmul.h"
#include "kernels/cuda/expert_launches.h"
#include "kernels/scratch_rows.h"

namespace kvrelay::cuda {
namespace {

// The host never learns which experts a row has chosen.
class CudaExpertMixer final : public ExpertMixer {
 public:
  CudaExpertMixer(const std::vector<ExpertLayer>& layers, Backend& backend, const Stream& stream,
                  Uploader& uploader)
      : layers_(layers), backend_(backend), stream_(stream) {
    std::vector<MatrixView> views;
    for (const ExpertLayer& layer : layers) {
      first_views_.push_back(std::ssize(views));
      for (const Matrix* matrix : layer.in) views.push_back(ViewOf(*matrix));
      for (const Matrix* matrix : layer.out) views.push_back(ViewOf(*matrix));
    }
    if (!views.empty()) views_ = uploader.Send<MatrixView>(views, view_memory_);
  }

  void Reserve(int num_rows) override {
    for (const ExpertLayer& layer : layers_) BuffersFor(layer, num_rows);
  }

  void Mix(int index, Rows x, Rows scores, Rows out) override {
    if (x.num_rows == 0) return;
    const ExpertLayer& layer = layers_[index];
    const auto [choices, expanded, results] = BuffersFor(layer, x.num_rows);
    const MatrixView* const in = views_ + first_views_[index];
    const Rows gate = expanded.Columns(0, layer.size());
    LaunchRouting(scores, choices, stream_);
    LaunchExpertProducts(choices, x, in, expanded, stream_);
    backend_.Run(ActivateOp{layer.activation, gate, expanded.Columns(layer.size(), layer.size())});
    LaunchExpertProducts(choices, gate, in + layer.in.size(), results, stream_);
    LaunchExpertSum(choices, results, out, stream_);
  }

 private:
  struct Buffers {
    ExpertChoices choices;
    // These have a row for each choice.
    Rows expanded;
    Rows results;
  };

  Buffers BuffersFor(const ExpertLayer& layer, int num_rows) {
    const Routing& routing = layer.routing;
    const int num_choices = num_rows * routing.num_active;
    return {{.routing = routing,
             .num_rows = num_rows,
             .experts = experts_.Get<int32_t>(num_choices),
             .weights = weights_.Get<float>(num_choices),
             .counts = counts_.Get<int32_t>(routing.num_experts),
             .lists = lists_.Get<int32_t>(int64_t{routing.num_experts} * num_rows)},
            expanded_.Get(num_choices, 2 * layer.size()),
            results_.Get(num_choices, layer.hidden_size())};
  }

  const std::vector<ExpertLayer> layers_;
  Backend& backend_;
  const Stream& stream_;
  Scratch view_memory_{stream_};
  const MatrixView* views_ = nullptr;  // [layer][in, out][expert], on the device
  std::vector<int64_t> first_views_;   // [layer]
  Scratch experts_{stream_};
  Scratch weights_{stream_};
  Scratch counts_{stream_};
  Scratch lists_{stream_};
  ScratchRows expanded_{backend_};
  ScratchRows results_{backend_};
};

}  // namespace

std::unique_ptr<ExpertMixer> CreateCudaExpertMixer(const std::vector<ExpertLayer>& layers,
                                                   Backend& backend, const Stream& stream,
                                                   Uploader& uploader) {
  return std::make_unique<CudaExpertMixer>(layers, backend, stream, uploader);
}

}  // namespace kvrelay::cuda
