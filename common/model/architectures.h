// Chooses among the supported families of model, which are in families/.
#pragma once

#include "common/model/config.h"
#include "common/model/settings.h"

namespace kvrelay {

// The decoder that `settings` describes, with transformers' defaults for absent keys, and with the
// family's default for eos_tokens. Meaningful only if settings.status() is then OK.
DecoderConfig ReadArchitecture(Settings& settings);

}  // namespace kvrelay
