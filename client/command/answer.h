#pragma once

#include <absl/status/statusor.h>

#include "client/command/options.h"

namespace kvrelay::command {

// Sends the request, and prints the answer in the form that the flags ask for. Returns kCancelled
// if an Interrupts has caught a Ctrl-C meanwhile.
absl::StatusOr<v1::GenerateResponse> Answer(const Client& client,
                                            const v1::GenerateRequest& request,
                                            const Options& options);

}  // namespace kvrelay::command
