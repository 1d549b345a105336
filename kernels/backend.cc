#include "kernels/backend.h"

#include <algorithm>
#include <stdexcept>

#include "kernels/host_sampler.h"
#include "kernels/host_state_store.h"
#include "kernels/reference/reference_recurrence.h"

namespace kvrelay {
namespace {

// Whether `tensor`, which is a member of `op`, may have its 16-bit type.
bool MayBe16Bit(const Op& op, const Rows& tensor) {
  if (const auto* product = std::get_if<MatMulOp>(&op)) {
    return &tensor == &product->x ||
           (&tensor == &product->out && tensor.dtype == product->weights->output_type());
  }
  if (const auto* norm = std::get_if<NormalizeOp>(&op)) {
    return &tensor == &norm->x || &tensor == &norm->out;
  }
  return !std::holds_alternative<EmbedOp>(op);
}

void CheckTensorTypes(const Backend& backend, const Op& op) {
  ForEachTensor(op, [&](const Rows& tensor) {
    if (tensor.dtype == DType::kF32) return;
    if (backend.takes_16_bit_activations() && !HasScales(tensor.dtype) && MayBe16Bit(op, tensor)) {
      return;
    }
    throw std::logic_error("an op on " + backend.name() + " was given " +
                           std::string(NameOf(tensor.dtype)) + " for a tensor that must be f32");
  });
}

}  // namespace

std::unique_ptr<Buffer> Backend::Upload(std::span<const float> values) {
  const int count = static_cast<int>(values.size());
  std::unique_ptr<Buffer> buffer = Allocate(count);
  Write(values, buffer->View(1, count));
  return buffer;
}

void Backend::Write(std::span<const float> values, Rows target) {
  std::ranges::copy(values, target.row(0));
}

std::span<const float> Backend::Download(Rows rows) {
  return {rows.row(0), static_cast<size_t>(rows.num_rows) * rows.num_cols};
}

std::unique_ptr<KvStore> Backend::CreateStateStore(const RecurrentShape& shape, int num_layers,
                                                   int num_states) {
  return std::make_unique<HostStateStore>(shape, num_layers, num_states);
}

std::unique_ptr<Recurrence> Backend::CreateRecurrence(const RecurrentShape& shape) {
  return CreateReferenceRecurrence(shape);
}

std::unique_ptr<ExpertMixer> Backend::CreateExpertMixer(const std::vector<ExpertLayer>& layers) {
  return CreateHostExpertMixer(*this, layers);
}

std::unique_ptr<Sampler> Backend::CreateSampler(int /*vocab_size*/) {
  return std::make_unique<HostSampler>();
}

void Backend::Run(const Op& op) {
  CheckTensorTypes(*this, op);
  const auto* product = std::get_if<MatMulOp>(&op);
  if (product == nullptr || product->weights->parts().empty()) return Execute(op);
  int first = 0;
  for (const std::unique_ptr<Matrix>& part : product->weights->parts()) {
    const int count = part->num_rows();
    const Rows bias = product->bias.is_absent() ? Rows() : product->bias.Columns(first, count);
    Execute(
        MatMulOp{product->x, part.get(), bias, product->mode, product->out.Columns(first, count)});
    first += count;
  }
}

void Backend::RunFused(const Op& producer, const MatMulOp& product) {
  CheckTensorTypes(*this, producer);
  CheckTensorTypes(*this, product);
  if (product.weights->parts().empty()) return ExecuteFused(producer, product);
  Execute(producer);
  Run(product);
}

void Backend::ExecuteFused(const Op& producer, const MatMulOp& product) {
  Execute(producer);
  Execute(product);
}

}  // namespace kvrelay
