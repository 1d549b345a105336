// Generation that injects text of the caller's after each marker in the output.
#pragma once

#include <absl/status/statusor.h>

#include "client/command/options.h"

namespace kvrelay::command {

// With `prints`, the text is streamed to standard output, except for text that an injection will
// replace. If the function fails, the request fails too and changes no session.
absl::StatusOr<v1::GenerateResponse> GenerateWithFunction(const Client& client,
                                                          const v1::GenerateRequest& request,
                                                          const InlineFunction& function,
                                                          bool prints,
                                                          const std::stop_token& cancel);

}  // namespace kvrelay::command
