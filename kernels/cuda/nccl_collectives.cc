#include <stdexcept>
#include <utility>

#include "kernels/cuda/nccl_communicator.h"
#include "kernels/cuda/nccl_library.h"

namespace kvrelay::cuda {
namespace {

size_t CountElements(Rows x) {
  if (x.stride != x.num_cols) throw std::logic_error("a collective takes only a dense tensor");
  return static_cast<size_t>(x.num_rows) * x.num_cols;
}

ncclDataType_t NcclTypeOf(Rows x) {
  if (x.dtype == DType::kF32) return ncclFloat32;
  if (x.dtype == DType::kBF16) return ncclBfloat16;
  throw std::logic_error("a collective takes only an f32 or bf16 tensor");
}

class NcclCollectives final : public Collectives {
 public:
  NcclCollectives(NcclHandle communicator, const Stream& stream)
      : communicator_(std::move(communicator)), stream_(stream) {}

  void AllReduce(Rows x) override {
    CheckNccl(nccl_.all_reduce(x.data, x.data, CountElements(x), NcclTypeOf(x), ncclSum,
                               communicator_.get(), stream_.get()));
  }

  void Broadcast(Rows x) override {
    CheckNccl(nccl_.broadcast(x.data, x.data, CountElements(x), NcclTypeOf(x), /*root=*/0,
                              communicator_.get(), stream_.get()));
  }

 private:
  const NcclLibrary& nccl_ = NcclLibrary::Get();
  const NcclHandle communicator_;
  const Stream& stream_;
};

}  // namespace

std::vector<std::unique_ptr<Collectives>> CreateNcclCollectives(
    std::span<const Stream* const> streams) {
  std::vector<int> devices;
  for (const Stream* stream : streams) devices.push_back(stream->device());
  std::vector<ncclComm_t> communicators(devices.size());
  CheckNccl(NcclLibrary::Get().init_all(communicators.data(), static_cast<int>(devices.size()),
                                        devices.data()));
  std::vector<std::unique_ptr<Collectives>> ends(streams.size());
  for (size_t rank = 0; rank < streams.size(); ++rank) {
    ends[rank] = std::make_unique<NcclCollectives>(NcclHandle(communicators[rank]), *streams[rank]);
  }
  return ends;
}

}  // namespace kvrelay::cuda
