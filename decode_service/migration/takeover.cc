#include "decode_service/migration/takeover.h"

#include <xxhash.h>

#include <algorithm>
#include <numeric>

#include "common/base/random.h"
#include "common/base/units.h"
#include "common/engine/reservation.h"
#include "common/engine/validate.h"
#include "common/format/tensor_file.h"
#include "common/transfer/protocol.h"
#include "decode_service/grpc/session_proto.h"
#include "decode_service/migration/ask_peers.h"
#include "decode_service/sessions/session_export.h"
#include "decode_service/sessions/session_record.h"

namespace kvrelay {
namespace {

using Response = v1::TakeSessionResponse;

constexpr size_t kPieceBytes = 1 << 20;
constexpr int64_t kMaxRecordPartBytes = int64_t{1} << 31;
constexpr double kMinStoreBytesPerSecond = 8 << 20;
// How long a fence stays on disk if the new owner is never heard of again.
constexpr double kFenceSeconds = 30 * 86400;

uint64_t ChecksumOf(const v1::TakeHeader& header, std::string_view record) {
  return XXH3_64bits_withSeed(record.data(), record.size(), header.dtype());
}

class Taker {
 public:
  Taker(Sessions& sessions, Arrival arrival, TakingTransport& transport, Duration stall_timeout,
        const std::stop_token& cancel)
      : sessions_(sessions),
        engine_(sessions.engine()),
        arrival_(arrival),
        transport_(transport),
        stall_timeout_(stall_timeout),
        cancel_(cancel) {}

  absl::Status Run(Sessions::Claim& claim, const std::vector<std::string>& fenced_tickets) {
    // Once the session is stored, it is quicker to go on than to settle later.
    std::optional<std::stop_callback<std::function<void()>>> on_cancel(
        std::in_place, cancel_, [this] { transport_.Cancel(); });
    const std::string ticket = RandomId() + RandomId();
    v1::TakeSessionRequest request;
    v1::TakeOpen& open = *request.mutable_open();
    *open.mutable_key() = ToProto(claim.session().key());
    open.set_ticket(ticket);
    const ModelInfo& model = engine_.model_info();
    *open.mutable_fingerprint() = ToProto(FingerprintOfKv(model, {assumes_long_factors_}));
    open.set_model_rope(model.fingerprint.rope);
    open.set_dtype(ToProto(engine_.geometry().dtype));
    open.mutable_fenced_tickets()->Add(fenced_tickets.begin(), fenced_tickets.end());
    KVRELAY_RETURN_IF_ERROR(Send(request));

    KVRELAY_ASSIGN_OR_RETURN(Session session, ReceiveSession(claim.session()));
    ++session.epoch;
    session.standing = Standing::kArriving;
    session.ticket = ticket;
    on_cancel.reset();
    KVRELAY_RETURN_IF_ERROR(claim.Replace(std::move(session)).status());
    request.set_stored(ticket);
    KVRELAY_RETURN_IF_ERROR(Send(request));
    KVRELAY_RETURN_IF_ERROR(Expect(Response::kFenced));
    if (message_.fenced() != ticket) return absl::DataLossError("it is fenced to another takeover");
    KVRELAY_RETURN_IF_ERROR(Activate(claim));

    // This only lets it drop its fence sooner.
    request.set_active(true);
    if (Send(request).ok())
      transport_.Receive(message_, Clock::now() + stall_timeout_).IgnoreError();
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Session> ReceiveSession(const Session& ours) {
    // The owner may have to wait for a turn to end, and then for pages.
    KVRELAY_RETURN_IF_ERROR(Expect(Response::kHeader, /*num_stalls=*/2));
    const v1::TakeHeader header = message_.header();
    KVRELAY_ASSIGN_OR_RETURN(SessionRecord record, ReceiveRecord(header));
    Session& session = record.session;
    Snapshot& snapshot = record.snapshot;
    if (!record.names_factors) snapshot.provenance.has_long_factors = assumes_long_factors_;
    const bool has_kv = header.dtype() != v1::D_TYPE_UNSPECIFIED;
    if (session.key() != ours.key() || !(has_kv || snapshot.can_be_rebuilt())) {
      return absl::DataLossError("it sent another session, or one without the KV that it needs");
    }
    if (const absl::Status fit = ValidateLength(snapshot.size(), engine_.limits()); !fit.ok()) {
      return absl::FailedPreconditionError(fit.message());
    }
    if (!ours.has_name() && arrival_ == Arrival::kOnRequest)
      KVRELAY_RETURN_IF_ERROR(sessions_.table().CheckNew({}));
    KVRELAY_RETURN_IF_ERROR(sessions_.table().CheckRoom(
        snapshot.can_be_rebuilt() ? 0 : snapshot.size(), &ours, arrival_));
    if (has_kv) {
      KVRELAY_ASSIGN_OR_RETURN(const DType dtype, FromProto(header.dtype()));
      KVRELAY_RETURN_IF_ERROR(ReceiveKv(dtype, std::move(snapshot), session));
    } else {
      session.snapshot = std::make_shared<Snapshot>(std::move(snapshot));
    }
    return std::move(session);
  }

  absl::StatusOr<SessionRecord> ReceiveRecord(const v1::TakeHeader& header) {
    const absl::Status damaged = absl::DataLossError("the session's record came damaged");
    size_t size_bytes = 0;
    for (const int64_t part :
         {header.fields_bytes(), header.tokens_bytes(), header.sinks_bytes()}) {
      if (part < 0 || part > kMaxRecordPartBytes) return damaged;
      size_bytes += part;
    }
    std::string bytes;
    while (bytes.size() < size_bytes) {
      KVRELAY_RETURN_IF_ERROR(Expect(Response::kRecord));
      bytes += message_.record();
    }
    if (bytes.size() != size_bytes || header.tokens_bytes() % sizeof(Token) != 0 ||
        ChecksumOf(header, bytes) != header.checksum())
      return damaged;
    const std::string_view record = bytes;
    std::vector<Token> tokens(header.tokens_bytes() / sizeof(Token));
    record.copy(reinterpret_cast<char*>(tokens.data()), header.tokens_bytes(),
                header.fields_bytes());
    return DecodeRecord(record.substr(0, header.fields_bytes()), std::move(tokens),
                        record.substr(size_bytes - header.sinks_bytes()), engine_.geometry());
  }

  absl::Status ReceiveKv(DType dtype, Snapshot snapshot, Session& session) {
    std::vector<int> places(CeilDiv(snapshot.size(), engine_.limits().page_size));
    std::iota(places.begin(), places.end(), 0);
    KVRELAY_ASSIGN_OR_RETURN(const PinnedPages pages,
                             ReservePages(engine_, std::ssize(places), cancel_, {kMovePriority}));
    for (ChunkSink sink(pages, {0, snapshot.size()}); !sink.is_complete();) {
      KVRELAY_RETURN_IF_ERROR(Expect(Response::kChunk));
      KVRELAY_RETURN_IF_ERROR(sink.Take(message_.chunk(), dtype));
    }
    return sessions_.Adopt(session, std::move(snapshot), pages, places);
  }

  absl::Status Send(const v1::TakeSessionRequest& request) {
    return transport_.Send(request, Clock::now() + stall_timeout_);
  }

  absl::Status Expect(Response::KindCase kind, int num_stalls = 1) {
    KVRELAY_RETURN_IF_ERROR(
        transport_.Receive(message_, Clock::now() + num_stalls * stall_timeout_));
    return message_.kind_case() == kind ? absl::OkStatus()
                                        : absl::DataLossError("it sent a message out of turn");
  }

  Sessions& sessions_;
  Engine& engine_;
  // An owner whose records name no LongRoPE factors has one set, which its context limit picks.
  const bool assumes_long_factors_ = engine_.limits().max_context >
                                     engine_.limits().original_context;
  const Arrival arrival_;
  TakingTransport& transport_;
  const Duration stall_timeout_;
  const std::stop_token& cancel_;
  Response message_;
};

// `pages` is null if no KV is to go.
absl::Status SendSession(const Session& session, const PinnedPages* pages, GivingCall& call,
                         Duration patience) {
  const Snapshot& snapshot = *session.snapshot;
  const std::string fields = EncodeFields(session, /*kv_file=*/"");
  const std::string_view tokens = BytesOf(snapshot.tokens),
                         sinks = snapshot.provenance.sinks ? BytesOf(snapshot.provenance.sinks->kv)
                                                           : "";
  const std::string record = Cat(fields, tokens, sinks);
  Response message;
  v1::TakeHeader& header = *message.mutable_header();
  header.set_fields_bytes(std::ssize(fields));
  header.set_tokens_bytes(std::ssize(tokens));
  header.set_sinks_bytes(std::ssize(sinks));
  if (pages) header.set_dtype(ToProto(pages->store().geometry().dtype));
  header.set_checksum(ChecksumOf(header, record));
  KVRELAY_RETURN_IF_ERROR(call.Write(message, patience));
  for (size_t sent = 0; sent < record.size(); sent += kPieceBytes) {
    message.set_record(record.substr(sent, kPieceBytes));
    KVRELAY_RETURN_IF_ERROR(call.Write(message, patience));
  }
  if (!pages) return absl::OkStatus();
  const KvGeometry& geometry = pages->store().geometry();
  const auto write = [&] { return call.Write(message, patience); };
  return ReadPiece(*pages, {0, 0, snapshot.size(), 0}, geometry.dtype,
                   AsChunks(message, geometry.num_heads, write));
}

// Null if the taker had better rebuild the KV, or if there is none.
absl::StatusOr<std::shared_ptr<KeptSequence>> HoldKv(Sessions& sessions, const Session& session,
                                                     v1::DType their_dtype,
                                                     const std::stop_token& cancel) {
  const bool is_worth_sending = their_dtype == ToProto(sessions.engine().geometry().dtype) &&
                                !sessions.Locate(session).pages.empty();
  if (session.snapshot->can_be_rebuilt() && !is_worth_sending) return nullptr;
  return sessions.Load(session, cancel, std::nullopt, {kMovePriority});
}

}  // namespace

absl::Status TakeSession(Sessions& sessions, Sessions::Claim& claim, Arrival arrival,
                         const std::vector<std::string>& fenced_tickets, TakingTransport& transport,
                         Duration stall_timeout, const std::stop_token& cancel) {
  return Taker(sessions, arrival, transport, stall_timeout, cancel).Run(claim, fenced_tickets);
}

absl::Status GiveSession(Sessions& sessions, GivingCall& call, Duration stall_timeout) {
  v1::TakeSessionRequest request;
  KVRELAY_RETURN_IF_ERROR(call.Read(request, stall_timeout).status());
  const v1::TakeOpen open = request.open();
  if (open.ticket().empty())
    return InvalidArgument("a takeover must begin with `open` and a ticket");
  Fingerprint theirs = FromProto(open.fingerprint());
  if (!open.model_rope().empty()) theirs.rope = open.model_rope();
  KVRELAY_RETURN_IF_ERROR(CheckFingerprints(sessions.engine().model_info().fingerprint, theirs,
                                            "the owner", "the taker"));
  KVRELAY_ASSIGN_OR_RETURN(Sessions::Claim claim,
                           sessions.table().AcquireHere(FromProto(open.key()), call.cancelled()));
  if (claim.session().standing == Standing::kArriving &&
      std::ranges::count(open.fenced_tickets(), claim.session().ticket) > 0) {
    KVRELAY_RETURN_IF_ERROR(Activate(claim));
  }
  const Session& session = claim.session();
  if (session.standing != Standing::kOwned) return NoSuchSession(session.id);
  {
    KVRELAY_ASSIGN_OR_RETURN(const std::shared_ptr<KeptSequence> kept,
                             HoldKv(sessions, session, open.dtype(), call.cancelled()));
    // Loading may have computed the KV again, with other LongRoPE factors.
    Session loaded = session;
    if (kept) loaded.snapshot = {kept, &kept->snapshot};
    KVRELAY_RETURN_IF_ERROR(
        SendSession(loaded, kept ? &*kept->pages : nullptr, call, stall_timeout));
  }
  // Much of the KV may still be on its way, and then all of it may have to go to a disk.
  const double size_bytes =
      1.0 * session.snapshot->size() * sessions.engine().geometry().TokenBytes();
  KVRELAY_RETURN_IF_ERROR(
      call.Read(request, 3 * stall_timeout + FromSeconds(size_bytes / kMinStoreBytesPerSecond))
          .status());
  if (request.stored() != open.ticket()) return InvalidArgument("the session was not stored");

  KVRELAY_RETURN_IF_ERROR(Fence(claim, open.ticket()));
  Response fenced;
  fenced.set_fenced(open.ticket());
  KVRELAY_RETURN_IF_ERROR(call.Write(fenced, stall_timeout));
  KVRELAY_RETURN_IF_ERROR(call.Read(request, stall_timeout).status());
  return request.active() ? claim.Remove() : InvalidArgument("the session was not made active");
}

absl::Status Fence(Sessions::Claim& claim, const std::string& ticket) {
  const Session& session = claim.session();
  return claim
      .Commit({.id = session.id,
               .ttl_seconds = kFenceSeconds,
               .tenant = session.tenant,
               .standing = Standing::kFenced,
               .epoch = session.epoch + 1,
               .ticket = ticket})
      .status();
}

absl::Status Activate(Sessions::Claim& claim) {
  Session session = claim.session();
  session.standing = Standing::kOwned;
  return claim.Replace(std::move(session)).status();
}

}  // namespace kvrelay
