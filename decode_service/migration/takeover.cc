#include "decode_service/migration/takeover.h"

#include <xxhash.h>

#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "common/base/random.h"
#include "common/base/units.h"
#include "common/engine/validate.h"
#include "common/format/tensor_file.h"
#include "common/net/convert.h"
#include "common/transfer/protocol.h"
#include "decode_service/migration/session_messages.h"
#include "decode_service/sessions/read_piece.h"
#include "decode_service/sessions/session_record.h"

namespace kvrelay {
namespace {

using Response = v1::TakeSessionResponse;

constexpr size_t kRecordPieceBytes = 1 << 20;
constexpr int64_t kMaxRecordPartBytes = int64_t{1} << 31;
constexpr double kMinStoreBytesPerSecond = 8 << 20;

uint64_t ChecksumOf(const v1::TakeHeader& header, std::string_view record) {
  return XXH3_64bits_withSeed(record.data(), record.size(), header.dtype());
}

absl::Status OutOfTurn() { return absl::DataLossError("it sent a message out of turn"); }

// The slot from which the layers with a sliding window go to a taker with this page size. The
// session's last token may be run again, so that token's window goes too.
int FirstWindowSlot(const Snapshot& snapshot, const KvGeometry& geometry, int page_size) {
  if (geometry.window.size == 0 || page_size <= 0 || !snapshot.provenance.is_derived()) return 0;
  return geometry.window.FirstSlot(snapshot.size() - 1) / page_size * page_size;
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

  absl::Status Run(SessionTable::Claim& claim, const ownership::Transition& transition) {
    const std::string& token = transition.next.pending_token;
    std::optional<std::stop_callback<std::function<void()>>> on_cancel(
        std::in_place, cancel_, [this] { transport_.Cancel(); });
    v1::TakeSessionRequest request;
    v1::TakeOpen& open = *request.mutable_open();
    *open.mutable_key() = ToProto(claim.session().key());
    open.set_ticket(token);
    *open.mutable_fingerprint() = ToProto(engine_.model_info().fingerprint);
    open.set_dtype(ToProto(engine_.geometry().dtype));
    open.set_page_size(engine_.geometry().page_size);
    open.mutable_fenced_tickets()->Add(transition.fenced_tokens.begin(),
                                       transition.fenced_tokens.end());
    KVRELAY_RETURN_IF_ERROR(Send(request));

    KVRELAY_ASSIGN_OR_RETURN(Session session, ReceiveSession(claim.session()));
    // From here on the takeover ignores its caller, as finishing is quicker than settling later.
    on_cancel.reset();
    const ownership::Received received{token, session.ownership.epoch};
    KVRELAY_RETURN_IF_ERROR(Advance(claim, received, OutOfTurn(), std::move(session)));
    request.set_stored(token);
    KVRELAY_RETURN_IF_ERROR(Send(request));

    KVRELAY_RETURN_IF_ERROR(Expect(Response::kFenced));
    KVRELAY_RETURN_IF_ERROR(Advance(claim, ownership::Fenced{message_.fenced()},
                                    absl::DataLossError("it is fenced to another takeover")));
    // The session is ours whatever becomes of this message, which only lets the fence go sooner.
    request.set_active(true);
    if (Send(request).ok())
      transport_.Receive(message_, Clock::now() + stall_timeout_).IgnoreError();
    return absl::OkStatus();
  }

 private:
  // Receives the record and the KV, if this worker has room for them. `ours` is what they replace.
  absl::StatusOr<Session> ReceiveSession(const Session& ours) {
    // The owner may have to wait for a turn to end, and then for pages.
    KVRELAY_RETURN_IF_ERROR(Expect(Response::kHeader, /*num_stalls=*/2));
    const v1::TakeHeader header = message_.header();
    KVRELAY_ASSIGN_OR_RETURN(SessionRecord record, ReceiveRecord(header));
    Session& session = record.session;
    Snapshot& snapshot = record.snapshot;
    const bool has_kv = header.dtype() != v1::D_TYPE_UNSPECIFIED;
    if (session.key() != ours.key() || !(has_kv || snapshot.can_be_rebuilt())) {
      return absl::DataLossError("it sent another session, or one without the KV that it needs");
    }
    const int first_window_slot = header.first_window_position();
    const int expected =
        FirstWindowSlot(snapshot, engine_.geometry(), engine_.geometry().page_size);
    if (first_window_slot != 0 && first_window_slot != expected) {
      return absl::DataLossError("it would leave out KV that the session needs");
    }
    const EngineLimits limits =
        has_kv ? engine_.limits().KeepingWindowFrom(first_window_slot, snapshot.size())
               : engine_.limits();
    if (const absl::Status fit = ValidateLength(snapshot.size(), limits); !fit.ok()) {
      return absl::FailedPreconditionError(fit.message());
    }
    if (!ours.has_name() && !ours.is_response() && arrival_ == Arrival::kOnRequest)
      KVRELAY_RETURN_IF_ERROR(sessions_.table().CheckNew({}));
    KVRELAY_RETURN_IF_ERROR(sessions_.table().CheckRoom(
        snapshot.can_be_rebuilt() ? 0 : snapshot.size(), &ours, arrival_));
    if (has_kv) {
      KVRELAY_ASSIGN_OR_RETURN(const DType dtype, FromProto(header.dtype()));
      KVRELAY_RETURN_IF_ERROR(ReceiveKv(dtype, first_window_slot, std::move(snapshot), session));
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

  absl::Status ReceiveKv(DType dtype, int first_window_slot, Snapshot snapshot, Session& session) {
    std::vector<int> indices(CeilDiv(snapshot.size(), engine_.limits().page_size));
    std::iota(indices.begin(), indices.end(), 0);
    KVRELAY_ASSIGN_OR_RETURN(const PinnedPages pages,
                             engine_.ReservePages(std::ssize(indices), cancel_, {kMovePriority},
                                                  kNoTenant, first_window_slot));
    for (ChunkSink sink(pages, {0, snapshot.size()}, first_window_slot); !sink.is_complete();) {
      KVRELAY_RETURN_IF_ERROR(Expect(Response::kChunk));
      KVRELAY_RETURN_IF_ERROR(sink.Take(message_.chunk(), dtype));
    }
    return sessions_.Adopt(session, std::move(snapshot), pages, indices);
  }

  absl::Status Send(const v1::TakeSessionRequest& request) {
    return transport_.Send(request, Clock::now() + stall_timeout_);
  }

  absl::Status Expect(Response::KindCase kind, int num_stalls = 1) {
    KVRELAY_RETURN_IF_ERROR(
        transport_.Receive(message_, Clock::now() + num_stalls * stall_timeout_));
    return message_.kind_case() == kind ? absl::OkStatus() : OutOfTurn();
  }

  Sessions& sessions_;
  Engine& engine_;
  const Arrival arrival_;
  TakingTransport& transport_;
  const Duration stall_timeout_;
  const std::stop_token& cancel_;
  Response message_;
};

// Sends the header, the record in pieces and, unless `pages` is null, the KV.
absl::Status SendSession(const Session& session, const PinnedPages* pages, int first_window_slot,
                         GivingCall& call, Duration timeout) {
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
  header.set_first_window_position(first_window_slot);
  header.set_checksum(ChecksumOf(header, record));
  KVRELAY_RETURN_IF_ERROR(call.Write(message, timeout));
  for (size_t sent = 0; sent < record.size(); sent += kRecordPieceBytes) {
    message.set_record(record.substr(sent, kRecordPieceBytes));
    KVRELAY_RETURN_IF_ERROR(call.Write(message, timeout));
  }
  if (!pages) return absl::OkStatus();
  const KvGeometry& geometry = pages->store().geometry();
  const auto write = [&] { return call.Write(message, timeout); };
  return ReadSequence(
      *pages, snapshot.size(),
      [&](int layer, SlotRange slots, std::string& block) {
        return AsChunks(message, ChunkHeads(geometry.ShapeOf(layer)), write)(layer, slots, block);
      },
      first_window_slot);
}

// Returns null if the taker had better rebuild the KV from the tokens: when the KV has left the
// pool, or has another type than the taker uses.
absl::StatusOr<std::shared_ptr<KeptSequence>> HoldKv(Sessions& sessions, const Session& session,
                                                     v1::DType their_dtype, int first_window_slot,
                                                     const std::stop_token& cancel) {
  const bool is_worth_sending = their_dtype == ToProto(sessions.engine().geometry().dtype) &&
                                !sessions.Locate(session).pages.empty();
  if (session.snapshot->can_be_rebuilt() && !is_worth_sending) return nullptr;
  return sessions.Load(session, cancel, FillTask{first_window_slot}, {kMovePriority});
}

// Sends the session, with its KV if that is worth it. The pages are held only while they are sent.
absl::Status LoadAndSend(Sessions& sessions, const Session& session, const v1::TakeOpen& open,
                         GivingCall& call, Duration stall_timeout) {
  const int first_window_slot =
      FirstWindowSlot(*session.snapshot, sessions.engine().geometry(), open.page_size());
  KVRELAY_ASSIGN_OR_RETURN(
      const std::shared_ptr<KeptSequence> kept,
      HoldKv(sessions, session, open.dtype(), first_window_slot, call.cancelled()));
  // Loading may have computed the KV again, with other LongRoPE factors.
  Session loaded = session;
  if (kept) loaded.snapshot = {kept, &kept->snapshot};
  return SendSession(loaded, kept ? &*kept->pages : nullptr, first_window_slot, call,
                     stall_timeout);
}

}  // namespace

std::string NewFencingToken() { return RandomId() + RandomId(); }

absl::Status Advance(SessionTable::Claim& claim, const ownership::Event& event,
                     absl::Status refusal, std::optional<Session> contents) {
  KVRELAY_ASSIGN_OR_RETURN(const ownership::Transition transition,
                           claim.Handle(event, std::move(contents)));
  if (transition.send == ownership::Send::kRefusal) return refusal;
  return absl::OkStatus();
}

absl::Status TakeSession(Sessions& sessions, SessionTable::Claim& claim, Arrival arrival,
                         const ownership::Transition& request, TakingTransport& transport,
                         Duration stall_timeout, const std::stop_token& cancel) {
  return Taker(sessions, arrival, transport, stall_timeout, cancel).Run(claim, request);
}

absl::Status GiveSession(Sessions& sessions, GivingCall& call, Duration stall_timeout) {
  v1::TakeSessionRequest request;
  KVRELAY_RETURN_IF_ERROR(call.Read(request, stall_timeout).status());
  const v1::TakeOpen open = request.open();
  const std::string& token = open.ticket();
  if (token.empty()) return InvalidArgument("a takeover must begin with `open` and a ticket");
  const Fingerprint theirs = FromProto(open.fingerprint());
  KVRELAY_RETURN_IF_ERROR(CheckFingerprints(sessions.engine().model_info().fingerprint, theirs,
                                            "the owner", "the taker"));

  KVRELAY_ASSIGN_OR_RETURN(SessionTable::Claim claim,
                           sessions.table().AcquireLocal(FromProto(open.key()), call.cancelled()));
  const ownership::Give give{token, {open.fenced_tickets().begin(), open.fenced_tickets().end()}};
  KVRELAY_RETURN_IF_ERROR(Advance(claim, give, NoSuchSession(open.key().id())));
  KVRELAY_RETURN_IF_ERROR(LoadAndSend(sessions, claim.session(), open, call, stall_timeout));

  // Much of the KV may still be on its way, and then all of it may have to go to a disk.
  const double size_bytes =
      1.0 * claim.session().snapshot->size() * sessions.engine().geometry().TokenBytes();
  const Duration store_timeout =
      3 * stall_timeout + FromSeconds(size_bytes / kMinStoreBytesPerSecond);
  KVRELAY_RETURN_IF_ERROR(call.Read(request, store_timeout).status());
  KVRELAY_RETURN_IF_ERROR(Advance(claim, ownership::Stored{request.stored()},
                                  InvalidArgument("the session was not stored")));
  Response fenced;
  fenced.set_fenced(token);
  KVRELAY_RETURN_IF_ERROR(call.Write(fenced, stall_timeout));

  KVRELAY_RETURN_IF_ERROR(call.Read(request, stall_timeout).status());
  if (!request.active()) return InvalidArgument("the session was not made active");
  return claim.Handle(ownership::Activated{token}).status();
}

}  // namespace kvrelay
