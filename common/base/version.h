#pragma once

namespace kvrelay {

// The release, such as "0.1.0".
const char* Version();

// The release and the compiler that built it.
const char* BuildId();

}  // namespace kvrelay
