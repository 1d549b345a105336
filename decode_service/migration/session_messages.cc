#include "decode_service/migration/session_messages.h"

#include <set>
#include <vector>

#include "common/base/status.h"

namespace kvrelay {
namespace {

int64_t PoolBytes(const KvGeometry& geometry, int64_t num_pages, int64_t num_window_pages) {
  return num_pages * geometry.PageBytes() -
         (num_pages - num_window_pages) * geometry.WindowPageBytes();
}

v1::Session DescribeOne(const Session& session, const Footprint& footprint,
                        const KvGeometry& geometry) {
  constexpr v1::Residence kResidences[] = {v1::RESIDENCE_POOL, v1::RESIDENCE_HOST,
                                           v1::RESIDENCE_DISK, v1::RESIDENCE_TOKENS};
  const Snapshot& snapshot = *session.snapshot;
  const bool is_spilled =
      footprint.residence == Residence::kHost || footprint.residence == Residence::kDisk;
  v1::Session proto;
  proto.set_id(session.id);
  proto.set_name(session.name);
  proto.set_tokens(snapshot.size());
  proto.set_messages(std::ssize(session.transcript.messages));
  proto.set_pages(std::ssize(footprint.pages));
  proto.set_shared_pages(std::ssize(footprint.shared_pages));
  proto.set_bytes((is_spilled
                       ? snapshot.size() * geometry.TokenBytes()
                       : PoolBytes(geometry, proto.pages(), std::ssize(footprint.window_pages))) +
                  (is_spilled || footprint.state != kNoState ? geometry.StateBytes() : 0));
  proto.set_residence(kResidences[static_cast<int>(footprint.residence)]);
  proto.set_next_position(snapshot.provenance.positions.At(snapshot.size()));
  proto.set_derived_from_tokens(snapshot.provenance.is_derived());
  proto.set_ttl_seconds(session.ttl_seconds);
  proto.set_created_unix_ms(session.created_unix_ms);
  proto.set_changed_unix_ms(session.changed_unix_ms);
  proto.set_revision(session.revision);
  proto.set_epoch(session.ownership.epoch);
  proto.set_problem(MessageOf(session.problem));
  return proto;
}

}  // namespace

v1::SessionKey ToProto(const SessionKey& key) {
  v1::SessionKey proto;
  proto.set_id(key.id);
  proto.set_tenant(key.tenant);
  return proto;
}

SessionKey FromProto(const v1::SessionKey& proto) { return {proto.id(), proto.tenant()}; }

v1::ListSessionsResponse Describe(const Sessions& sessions, std::span<const SessionPtr> listed) {
  const KvGeometry& geometry = sessions.engine().geometry();
  v1::ListSessionsResponse response;
  const std::vector<Footprint> footprints = sessions.Locate(listed);
  std::set<PageId> pages, shared_pages, window_pages;
  std::set<StateId> states;
  v1::SessionTotals& totals = *response.mutable_totals();
  for (size_t i = 0; i < listed.size(); ++i) {
    const v1::Session& added = *response.add_sessions() =
        DescribeOne(*listed[i], footprints[i], geometry);
    pages.insert(footprints[i].pages.begin(), footprints[i].pages.end());
    shared_pages.insert(footprints[i].shared_pages.begin(), footprints[i].shared_pages.end());
    window_pages.insert(footprints[i].window_pages.begin(), footprints[i].window_pages.end());
    if (footprints[i].state != kNoState) states.insert(footprints[i].state);
    totals.set_tokens(totals.tokens() + added.tokens());
    if (added.pages() == 0) totals.set_spilled_bytes(totals.spilled_bytes() + added.bytes());
  }
  totals.set_sessions(std::ssize(listed));
  totals.set_pages(std::ssize(pages));
  totals.set_shared_pages(std::ssize(shared_pages));
  totals.set_pool_bytes(PoolBytes(geometry, totals.pages(), std::ssize(window_pages)) +
                        std::ssize(states) * geometry.StateBytes());
  return response;
}

v1::Session Describe(const Sessions& sessions, const SessionPtr& session) {
  return Describe(sessions, {&session, 1}).sessions(0);
}

}  // namespace kvrelay
