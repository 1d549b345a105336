#include "common/model/split_expert_mixer.h"

#include "kernels/scratch_rows.h"

namespace kvrelay {
namespace {

class SplitExpertMixer final : public ExpertMixer {
 public:
  SplitExpertMixer(Backend& device, Backend& host, const std::vector<ExpertLayer>& layers,
                   int num_host_layers)
      : device_(device),
        host_(host),
        num_host_layers_(num_host_layers),
        on_host_(host.CreateExpertMixer({layers.begin(), layers.begin() + num_host_layers})),
        on_device_(device.CreateExpertMixer({layers.begin() + num_host_layers, layers.end()})) {}

  void Reserve(int num_rows) override {
    on_host_->Reserve(num_rows);
    on_device_->Reserve(num_rows);
  }

  // The tensors for experts on the host are dense and f32, as Download() and Write() need.
  void Mix(int layer, Rows x, Rows scores, Rows out) override {
    if (layer >= num_host_layers_) return on_device_->Mix(layer - num_host_layers_, x, scores, out);
    const Rows result = result_.Get(out.num_rows, out.num_cols);
    on_host_->Mix(layer, ToHost(x, inputs_), ToHost(scores, scores_), result);
    device_.Write(host_.Download(result), out);
  }

 private:
  Rows ToHost(Rows rows, ScratchRows& scratch) {
    const Rows copy = scratch.Get(rows.num_rows, rows.num_cols);
    host_.Write(device_.Download(rows), copy);
    return copy;
  }

  Backend& device_;
  Backend& host_;
  const int num_host_layers_;
  const std::unique_ptr<ExpertMixer> on_host_;
  const std::unique_ptr<ExpertMixer> on_device_;
  ScratchRows inputs_{host_};
  ScratchRows scores_{host_};
  ScratchRows result_{host_};
};

}  // namespace

std::unique_ptr<ExpertMixer> CreateSplitExpertMixer(Backend& device, Backend& host,
                                                    const std::vector<ExpertLayer>& layers,
                                                    int num_host_layers) {
  return std::make_unique<SplitExpertMixer>(device, host, layers, num_host_layers);
}

}  // namespace kvrelay
