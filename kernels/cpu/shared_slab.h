// Memory for weights, of which a user's processes keep one copy between them.
// docs/shared-machine.md describes it as users see it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "kernels/cpu/thread_pool.h"
#include "kernels/descriptor.h"
#include "kernels/mapped_memory.h"

namespace kvrelay {

// A memory file that is filled, and then shared: it is either replaced by an equal file that
// another process offers, or sealed and offered itself. Every process fills a slab of its own and
// compares all of its bytes, so it never has to trust another, or to wait while another loads. The
// system frees a file when its last holder ends. Not thread-safe.
class SharedSlab {
 public:
  // Whether this system has memory files, and gives them huge pages if it does for private memory.
  static bool IsSupported();

  // An empty slab, which is shared only with slabs of the same `name`. Null if the system refuses.
  static std::unique_ptr<SharedSlab> Create(std::string name, int64_t capacity_bytes);

  // Never changes.
  std::byte* data() const { return addresses_.data(); }

  // Makes at least the first `size_bytes` usable, up to the capacity. New bytes are zero, and are
  // spread over the NUMA nodes of `pool`'s threads. Returns false if the system refuses.
  bool Grow(int64_t size_bytes, ThreadPool& pool);

  // Makes the bytes read-only, and shares them if it can. Call it once, after the last Grow().
  // Throws std::bad_alloc if the system cannot map them again.
  void Share();

 private:
  enum class Peers {
    kOfferEqual,  // One of them offers an equal file.
    kMayOffer,    // One of them has a claim on a file of this size.
    kOfferNone,
  };

  SharedSlab(std::string name, Descriptor file, int64_t capacity_bytes);

  // Sets `equal` if the result is kOfferEqual.
  Peers AskPeers(Descriptor& equal) const;
  // Returns a peer's equal file, or nothing if it falls to this slab to offer its own.
  Descriptor FindEqualOrClaim() const;
  bool HasSameBytes(const Descriptor& other) const;
  void MapReadOnly(const Descriptor& file);

  const std::string name_;
  Descriptor file_;
  const MappedMemory addresses_;  // The file is mapped over these.
  int64_t size_bytes_ = 0;        // Whole huge pages.
};

}  // namespace kvrelay
