#include "decode_service/sessions/session_record.h"

#include <algorithm>

#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

Json PositionsJson(const Positions& positions, int num_slots) {
  Json runs = Json::array();
  for (const auto [first, count] : positions.Runs(num_slots)) runs.push_back({first, count});
  return {{"runs", runs}, {"next", positions.At(num_slots)}};
}

absl::StatusOr<Positions> PositionsFrom(const Json& object) {
  std::vector<Positions::Run> runs;
  for (const Json& run : object.at("runs")) runs.push_back({run.at(0), run.at(1)});
  return Positions::FromRuns(runs, object.at("next"));
}

absl::StatusOr<Sinks> SinksFrom(const Json& positions, std::string_view bytes,
                                const KvGeometry& geometry) {
  const int64_t slot_bytes = geometry.TokenBytes(DType::kF32);
  if (std::ssize(bytes) % slot_bytes != 0) return InvalidArgument("its sinks are not whole tokens");
  Sinks sinks{static_cast<int>(std::ssize(bytes) / slot_bytes)};
  KVRELAY_ASSIGN_OR_RETURN(sinks.positions, PositionsFrom(positions));
  sinks.kv.resize(bytes.size() / sizeof(float));
  std::ranges::copy(bytes, reinterpret_cast<char*>(sinks.kv.data()));
  return sinks;
}

Ownership OwnershipFrom(const Json& fields) {
  Ownership stored{OwnershipState::kOwned, fields.value("epoch", int64_t{0}),
                   fields.value("ticket", "")};
  if (fields.value("arriving", false)) stored.state = OwnershipState::kArriving;
  if (fields.value("fenced", false)) stored.state = OwnershipState::kFenced;
  return stored;
}

// Throws if a member is missing or of the wrong type.
absl::StatusOr<SessionRecord> RecordFrom(const Json& fields, std::string_view sinks,
                                         const KvGeometry& geometry) {
  SessionRecord record{{fields.at("id"), fields.at("name"), fields.at("ttl_seconds"),
                        fields.at("created_unix_ms"), fields.at("changed_unix_ms")}};
  record.kv_file = fields.value("kv_file", "");
  Session& session = record.session;
  KVRELAY_ASSIGN_OR_RETURN(session.transcript,
                           Transcript::FromJson(fields.at("chat").get<std::string>()));
  session.tenant = fields.value("tenant", kNoTenant);
  session.revision = fields.value("revision", int64_t{0});
  session.ownership = OwnershipFrom(fields);
  session.change_keys = fields.value("change_keys", std::vector<std::string>());
  session.creation_key = fields.value("creation_key", "");
  session.creation_index = fields.value("creation_index", 0);
  if (session.is_response() && session.has_contents()) {
    session.response = std::make_shared<ResponseTexts>(
        ResponseTexts{fields.at("response_history"), fields.at("response_reply")});
  }

  Provenance& provenance = record.snapshot.provenance;
  provenance.has_long_factors = fields.value("long_factors", false);
  provenance.num_derived = fields.value("derived_tokens", Provenance::kAll);
  provenance.num_unedited = fields.value("unedited_tokens", Provenance::kAll);
  KVRELAY_ASSIGN_OR_RETURN(provenance.positions, PositionsFrom(fields.at("positions")));
  if (const Json* positions = FindMember(fields, "sink_positions")) {
    KVRELAY_ASSIGN_OR_RETURN(Sinks saved, SinksFrom(*positions, sinks, geometry));
    provenance.sinks = std::make_shared<Sinks>(std::move(saved));
  }
  return record;
}

}  // namespace

std::string EncodeFields(const Session& session, const std::string& kv_file) {
  const Provenance& provenance = session.snapshot->provenance;
  Json fields = {{"id", session.id},
                 {"name", session.name},
                 {"ttl_seconds", session.ttl_seconds},
                 {"created_unix_ms", session.created_unix_ms},
                 {"changed_unix_ms", session.changed_unix_ms},
                 {"chat", session.transcript.ToJson()},
                 {"positions", PositionsJson(provenance.positions, session.snapshot->size())},
                 {"tenant", session.tenant},
                 {"revision", session.revision},
                 {"epoch", session.ownership.epoch},
                 {"ticket", session.ownership.fencing_token},
                 {"change_keys", session.change_keys},
                 {"long_factors", provenance.has_long_factors}};
  if (!session.creation_key.empty()) fields["creation_key"] = session.creation_key;
  if (session.creation_index > 0) fields["creation_index"] = session.creation_index;
  if (session.state() == OwnershipState::kArriving) fields["arriving"] = true;
  if (session.state() == OwnershipState::kFenced) fields["fenced"] = true;
  if (!provenance.is_derived()) fields["derived_tokens"] = provenance.num_derived;
  if (provenance.num_unedited != Provenance::kAll)
    fields["unedited_tokens"] = provenance.num_unedited;
  if (const auto& sinks = provenance.sinks)
    fields["sink_positions"] = PositionsJson(sinks->positions, sinks->num_slots);
  if (session.response) {
    fields["response_history"] = session.response->history;
    fields["response_reply"] = session.response->reply;
  }
  if (!kv_file.empty()) fields["kv_file"] = kv_file;
  return fields.dump();
}

absl::StatusOr<SessionRecord> DecodeRecord(std::string_view fields, std::vector<Token> tokens,
                                           std::string_view sinks, const KvGeometry& geometry) {
  try {
    KVRELAY_ASSIGN_OR_RETURN(SessionRecord record,
                             RecordFrom(Json::parse(fields), sinks, geometry));
    record.snapshot.tokens = std::move(tokens);
    return record;
  } catch (const Json::exception& error) {
    return InvalidArgument(error.what());
  }
}

}  // namespace kvrelay
