// Finds the memory files (memfd_create) of a user's kvrelay processes, through /proc. Their holders
// take no part in this, so it works while they are frozen.
#pragma once

#include <string>
#include <vector>

#include "kernels/descriptor.h"

namespace kvrelay {

// Opens, read-only, each memory file called `name` that belongs to this user, and that is held by
// this process or by one whose name starts with "kvrelay". A file with several holders comes once.
std::vector<Descriptor> OpenPeerFiles(const std::string& name);

// Another descriptor for the same file, through which it cannot be written. Empty on failure.
Descriptor ReopenReadOnly(const Descriptor& file);

}  // namespace kvrelay
