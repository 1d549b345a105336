#include "kernels/cuda/nccl_communicator.h"

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "kernels/cuda/cuda_staging_buffer.h"
#include "kernels/cuda/devices.h"
#include "kernels/cuda/nccl_library.h"

namespace kvrelay::cuda {
namespace {

constexpr int kSender = 0;
constexpr int kReceiver = 1;
// Each channel takes memory for its buffers, and a multiprocessor from the model while it works.
constexpr int kMaxChannels = 8;

// A non-blocking communicator of two ranks, with a stream of its own: a peer that dies leaves that
// stream stuck, so nothing else may ever wait for it.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(int device, const ncclUniqueId& id, bool sends)
      : stream_(device), sends_(sends) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.maxCTAs = kMaxChannels;
    ncclComm_t made = nullptr;
    const ncclResult_t result = nccl_.init(&made, 2, id, sends ? kSender : kReceiver, &config);
    communicator_.reset(made);
    CheckNccl(result);
  }

  bool IsIdle() override {
    stream_.Bind();
    ncclResult_t state = ncclSuccess;
    CheckNccl(nccl_.get_state(communicator_.get(), &state));
    if (!CheckNccl(state)) return false;
    // Only now has NCCL's own thread put the operation on the stream.
    if (std::exchange(is_being_posted_, false)) moved_.Record(stream_);
    return moved_.IsReached();
  }

  void Post(StagingBuffer& buffer, int section) override {
    const std::span<std::byte> bytes =
        static_cast<const CudaStagingBuffer&>(buffer).Section(section);
    is_being_posted_ = true;
    CheckNccl(sends_ ? nccl_.send(bytes.data(), bytes.size(), ncclUint8, kReceiver,
                                  communicator_.get(), stream_.get())
                     : nccl_.receive(bytes.data(), bytes.size(), ncclUint8, kSender,
                                     communicator_.get(), stream_.get()));
  }

 private:
  const NcclLibrary& nccl_ = NcclLibrary::Get();
  const Stream stream_;
  const Event moved_;
  const bool sends_;
  bool is_being_posted_ = false;
  NcclHandle communicator_;  // Last, so that its abort unblocks the stream.
};

int VersionCode() {
  int code = 0;
  CheckNccl(NcclLibrary::Get().get_version(&code));
  return code;
}

// NCCL refuses two ranks on one GPU, unless NCCL_HOSTID makes it take them for two machines.
std::string DeviceIdOf(int device) {
  const char* const host_id = std::getenv("NCCL_HOSTID");
  return DescribeDevice(device).uuid + (host_id == nullptr ? "" : host_id);
}

class NcclFactory final : public CommunicatorFactory {
 public:
  explicit NcclFactory(int device) : device_(device) {}

  std::string library() const override { return library_; }
  std::string device_id() const override { return device_id_; }
  // Earlier releases keep the state of a call that is in progress in one variable for each thread.
  bool allows_concurrent_calls() const override { return VersionCode() >= NCCL_VERSION(2, 27, 3); }
  std::unique_ptr<StagingBuffer> CreateStagingBuffer() override {
    return std::make_unique<CudaStagingBuffer>(device_);
  }

  std::string Invite() override {
    KVRELAY_CUDA(cudaSetDevice(device_));
    ncclUniqueId id;
    CheckNccl(NcclLibrary::Get().get_unique_id(&id));
    return {id.internal, sizeof id.internal};
  }

  std::unique_ptr<Communicator> Connect(const std::string& invitation, bool sends) override {
    ncclUniqueId id;
    if (invitation.size() != sizeof id.internal)
      throw std::runtime_error("the invitation is not NCCL's");
    std::memcpy(id.internal, invitation.data(), sizeof id.internal);
    return std::make_unique<NcclCommunicator>(device_, id, sends);
  }

 private:
  const int device_;
  const std::string library_ = "NCCL " + NcclVersion();
  const std::string device_id_ = DeviceIdOf(device_);
};

}  // namespace

std::string NcclVersion() {
  const int code = VersionCode();
  return std::to_string(code / 10000) + "." + std::to_string(code / 100 % 100) + "." +
         std::to_string(code % 100);
}

std::unique_ptr<CommunicatorFactory> CreateNcclFactory(int device) {
  return std::make_unique<NcclFactory>(device);
}

}  // namespace kvrelay::cuda
