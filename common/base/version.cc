#include "common/base/version.h"

namespace kvrelay {

const char* Version() { return KVRELAY_VERSION; }

const char* BuildId() { return KVRELAY_VERSION "-" KVRELAY_COMPILER; }

}  // namespace kvrelay
