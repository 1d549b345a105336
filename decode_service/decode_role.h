#pragma once

#include <memory>
#include <vector>

#include "common/worker/worker.h"
#include "decode_service/routing/remote_prefill.h"
#include "decode_service/serving/generation_config.h"
#include "decode_service/serving/prompt_encoder.h"
#include "decode_service/sessions/session.h"

namespace kvrelay {

// The role serves InferenceService, SessionService and the HTTP API, and PeerService and
// PrefillService if there are `peers`. With neither those nor prefill workers, it computes every
// prompt itself.
RoleFactory DecodeRoleFactory(std::shared_ptr<const PromptEncoder> encoder,
                              RemotePrefillOptions remote, SessionOptions sessions,
                              std::vector<Address> peers = {}, GenerationDefaults defaults = {});

}  // namespace kvrelay
