#pragma once

#include <vector>

#include "kernels/cuda/runtime.h"
#include "kernels/kv_store.h"
#include "kernels/page_memory.h"
#include "kernels/shard.h"

namespace kvrelay::cuda {

// A stream on which slots move into and out of a pool, beside the engine's.
struct SideStream {
  static constexpr int kMaxPages = 4096;

  SideStream(int device, int64_t upload_bytes) : stream(device), uploader(stream, upload_bytes) {}

  const Stream stream;
  Uploader uploader;
  const Memory pages = Memory::OnDevice(kMaxPages * sizeof(PageId), stream);
};

// What the stores of KV and of recurrent states share: memory that is committed on demand, and the
// order of the work on it.
//
// Scatters, page copies and edits return before they are done, so each leaves an event, and
// whatever touches the pool next waits for those. A pass leaves none: AwaitStored() comes before
// its slots are gathered, and the host waits for its end before a transfer gets its pages.
class CudaStore : public KvStore {
 public:
  const KvGeometry& geometry() const final { return geometry_; }
  int num_pages() const final { return num_pages_; }
  bool Commit(PageId page) final { return memory_.Commit(page); }
  void Prepare(PageId page) final { memory_.Prepare(page); }
  void Discard(std::span<const PageId> pages) final;
  int64_t committed_bytes() const final { return memory_.committed_bytes(); }

  // See PageMemory::Require().
  void Require(std::span<const PageId> pages) const { memory_.Require(pages); }
  // Makes the later work of `stream` wait for earlier scatters, copies and edits. Thread-safe.
  void MakeWait(const Stream& stream) const;

  // The device memory that ExchangeStaged() needs for a shard. It is a multiple of kAccessBytes.
  virtual int64_t StagedBytes(int num_slots, DType dtype, int num_shards) const = 0;
  // Queues a gather of one shard of the heads to the device memory at `staged`, or a scatter from
  // it.
  virtual void ExchangeStaged(const KvSlots& slots, DType dtype, Shard shard, std::byte* staged,
                              bool gathers, SideStream& side) const = 0;

 protected:
  // The last of `arrays` ends the pool. See ReserveOnDevice() for the granule.
  CudaStore(const KvGeometry& geometry, int num_pages, const std::vector<SheetArray>& arrays,
            int64_t wanted_granule_bytes, const Stream& compute);

  std::byte* data() const { return memory_.data(); }
  const Stream& compute() const { return compute_; }

  // Call these after queueing a page copy or an edit on compute(), and a scatter on `stream`.
  void RecordEdit() const { edited_.Record(compute_); }
  void RecordScatter(const Stream& stream) const { scattered_.Record(stream); }

 private:
  const KvGeometry geometry_;
  const int num_pages_;
  const Stream& compute_;
  // Unmapping does not wait for the device. A derived class owns a Memory, whose destructor does.
  mutable PageMemory memory_;
  const Event edited_;
  const Event scattered_;
};

}  // namespace kvrelay::cuda
