#include "client/command/session_lookup.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay::command {
namespace {

// Commands that race to create a name retry, since the winner may delete its session again.
constexpr int kMaxAttempts = 50;

bool LooksLikeId(const std::string& word) {
  return word.size() == 32 && std::ranges::all_of(word, absl::ascii_isxdigit);
}

// Whether the status means that the session exists but the worker cannot open it. Such a session
// can still be deleted.
bool IsUnopened(const absl::Status& status) {
  return absl::IsDataLoss(status) || absl::IsFailedPrecondition(status);
}

void DeleteIfEmpty(const Client& client, const std::string& id) {
  v1::DeleteSessionRequest request;
  request.set_session_id(id);
  request.set_only_if_empty(true);  // Another command may have taken a turn meanwhile.
  client.DeleteSession(request).IgnoreError();
}

}  // namespace

absl::Status CheckSessionName(const std::string& word) {
  if (word.empty()) return InvalidArgument("a session's name or id cannot be empty");
  return Annotate(CheckUtf8(word), "a session's name");
}

absl::StatusOr<std::string> FindSession(const Client& client, const std::string& name_or_id) {
  KVRELAY_RETURN_IF_ERROR(CheckSessionName(name_or_id));
  absl::Status as_id;
  if (LooksLikeId(name_or_id)) {
    v1::GetSessionRequest request;
    request.set_session_id(absl::AsciiStrToLower(name_or_id));
    as_id = client.GetSession(request).status();
    if (as_id.ok() || IsUnopened(as_id)) return request.session_id();
  }
  v1::ListSessionsRequest request;
  request.set_name(name_or_id);
  KVRELAY_ASSIGN_OR_RETURN(const v1::ListSessionsResponse listed, client.ListSessions(request));
  if (!listed.sessions().empty()) return listed.sessions(0).id();
  if (!as_id.ok() && !absl::IsNotFound(as_id)) return as_id;
  if (!as_id.ok()) {
    return Error(
        absl::StatusCode::kNotFound, "there is no session with the id or the name ", name_or_id,
        " on ", client.target(),
        "; a name that looks like an id is made only by `kvrelay session create` or `fork`");
  }
  return Error(absl::StatusCode::kNotFound, "there is no session named \"", name_or_id, "\" on ",
               client.target(), "; `kvrelay session list` shows those that there are");
}

absl::Status UseOrCreate(const Client& client, const std::string& name_or_id, const SessionUse& use,
                         const std::function<absl::Status()>& create, Contents contents) {
  for (int attempt = 1;; ++attempt) {
    const absl::StatusOr<std::string> id = FindSession(client, name_or_id);
    if (id.ok()) return use(*id);
    // FAILED_PRECONDITION means that the name is in the state folder of a stopped worker.
    const bool is_new = absl::IsNotFound(id.status()) ||
                        (contents == Contents::kGiven && absl::IsFailedPrecondition(id.status()));
    if (!is_new || LooksLikeId(name_or_id)) return id.status();
    absl::Status created = create();
    if (!absl::IsAlreadyExists(created) || attempt == kMaxAttempts) return created;
  }
}

absl::Status WithSession(const Client& client, const std::string& name_or_id,
                         const SessionUse& use) {
  return UseOrCreate(client, name_or_id, use, [&]() -> absl::Status {
    v1::CreateSessionRequest request;
    request.set_name(name_or_id);
    KVRELAY_ASSIGN_OR_RETURN(const auto created, client.CreateSession(request));
    absl::Status used = use(created.session().id());
    if (!used.ok()) DeleteIfEmpty(client, created.session().id());
    return used;
  });
}

absl::Status DeleteSession(const Client& client, const std::string& id) {
  v1::DeleteSessionRequest request;
  request.set_session_id(id);
  return client.DeleteSession(request).status();
}

}  // namespace kvrelay::command
