// Stands in for the one function of Highway's library that kvrelay calls. A program that is linked
// with this has no CPU target.

#include <cstdint>

namespace hwy {

int64_t SupportedTargets() { return 0; }

}  // namespace hwy
