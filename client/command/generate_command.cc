// `kvrelay generate`.
#include "client/command/answer.h"
#include "client/command/commands.h"
#include "client/command/prompt.h"
#include "client/command/session_lookup.h"
#include "common/base/status.h"

namespace kvrelay::command {

absl::Status Generate(const Options& options) {
  if (!HasPrompt(options) && (!options.session || options.request.resend())) {
    return InvalidArgument(
        "give a prompt as an argument, or with --prompt, --prompt-file, --token-ids or "
        "--embeddings");
  }
  KVRELAY_ASSIGN_OR_RETURN(v1::GenerateRequest request, RequestWithPrompt(options));
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  if (!options.session) return Answer(client, request, options).status();

  const auto take_turn = [&](const std::string& id) -> absl::Status {
    request.set_session_id(id);
    if (request.has_chat() && !request.resend()) {
      KVRELAY_RETURN_IF_ERROR(DropRepeatedSystemMessage(client, id, *request.mutable_chat()));
    }
    return Answer(client, request, options).status();
  };
  if (HasPrompt(options)) return WithSession(client, *options.session, take_turn);
  KVRELAY_ASSIGN_OR_RETURN(const std::string id, FindSession(client, *options.session));
  return take_turn(id);
}

}  // namespace kvrelay::command
