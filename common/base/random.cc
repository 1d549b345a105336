#include "common/base/random.h"

#include <sys/random.h>

#include "common/base/check.h"
#include "common/base/status.h"

namespace kvrelay {

uint64_t RandomBits() {
  uint64_t bits = 0;
  KVRELAY_CHECK(getentropy(&bits, sizeof bits) == 0);
  return bits;
}

std::string RandomId() { return Cat(absl::Hex(RandomBits(), absl::kZeroPad16)); }

}  // namespace kvrelay
