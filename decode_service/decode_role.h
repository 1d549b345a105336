#pragma once

#include <memory>

#include "common/engine/generator.h"
#include "common/worker/worker.h"
#include "decode_service/routing/remote_prefill.h"
#include "decode_service/serving/prompt_encoder.h"
#include "decode_service/sessions/session.h"

namespace kvrelay {

// Serves InferenceService and SessionService, and with `peers` PeerService. Without prefill
// workers, it computes every prompt itself.
RoleFactory DecodeRoleFactory(std::shared_ptr<const PromptEncoder> encoder,
                              RemotePrefillOptions remote, SessionOptions sessions,
                              std::vector<Address> peers = {}, GenerationDefaults defaults = {});

}  // namespace kvrelay
