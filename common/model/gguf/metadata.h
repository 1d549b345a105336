// Typed access to a GGUF file's metadata.
#pragma once

#include <string>

#include "common/format/gguf/header.h"
#include "common/model/settings.h"

namespace kvrelay::gguf {

// The keys that start with `prefix`, without it. Refusals name `origin` and the whole key.
Settings SettingsUnder(const Header& header, const std::string& prefix, const std::string& origin);

// The value of general.architecture, or an empty text.
std::string ArchitectureOf(const Header& header);

}  // namespace kvrelay::gguf
