#include "decode_service/serving/stored_responses.h"

#include <absl/strings/escaping.h>
#include <openssl/sha.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "decode_service/serving/turn.h"

namespace kvrelay {
namespace {

// A record's header has a limit, and escapes these texts twice more.
constexpr int64_t kMaxResponseBytes = 16 << 20;

constexpr char kDoNotStore[] = R"(send "store": false)";

}  // namespace

std::string ResponseIdOf(std::string_view origin) {
  // Callers choose much of the origin, so they must not be able to aim at a given id.
  char digest[SHA256_DIGEST_LENGTH];
  SHA256(reinterpret_cast<const unsigned char*>(origin.data()), origin.size(),
         reinterpret_cast<unsigned char*>(digest));
  return absl::BytesToHexString({digest, kResponseIdLength / 2});
}

absl::Status StoredResponses::CheckSize(int64_t size_bytes) const {
  const int64_t memory_bytes = sessions_.table().response_limits().memory_bytes;
  const int64_t limit = std::min(memory_bytes, kMaxResponseBytes);
  if (size_bytes <= limit) return absl::OkStatus();
  return InvalidArgument("store would keep ", FormatBytes(size_bytes),
                         " for this response and its history, and the limit is ",
                         FormatBytes(limit),
                         limit == memory_bytes ? " (--response-memory); " : "; ", kDoNotStore);
}

absl::StatusOr<SessionPtr> StoredResponses::Find(const Caller& caller, const std::string& id,
                                                 const std::stop_token& cancel) const {
  return sessions_.table().Find({id, caller.tenant}, cancel, SessionKind::kResponse);
}

absl::Status StoredResponses::Delete(const Caller& caller, const std::string& id,
                                     const std::stop_token& cancel) const {
  KVRELAY_ASSIGN_OR_RETURN(
      SessionTable::Claim claim,
      sessions_.table().Acquire({id, caller.tenant}, cancel, SessionKind::kResponse));
  return claim.Remove();
}

absl::Status StoredResponses::Generate(const Caller& caller, const GenerateRequest& request,
                                       Delivery delivery, const Options& options,
                                       GenerationSink on_steps,
                                       absl::FunctionRef<ResponseTexts()> describe,
                                       const std::stop_token& cancel) const {
  Generation generation = MakeGeneration(request.params, caller, generator_.defaults());
  KVRELAY_RETURN_IF_ERROR(SetInputWithoutSession(encoder_, request, generation.request));
  KVRELAY_RETURN_IF_ERROR(ShapeOutput(encoder_, request.prompt, request.params, generation));
  Session response{.id = options.id, .tenant = caller.tenant};
  const Session& base = options.parent ? *options.parent : response;
  const std::vector<Token>& old_tokens = base.snapshot->tokens;
  const int num_shared =
      std::ranges::mismatch(old_tokens, generation.request.input.tokens).in1 - old_tokens.begin();
  KVRELAY_RETURN_IF_ERROR(sessions_.SetHistory(base, num_shared, generation.request));
  KVRELAY_RETURN_IF_ERROR(generator_.Validate(generation));
  if (delivery == Delivery::kWhole) {
    KVRELAY_RETURN_IF_ERROR(generator_.ValidateWholeReply({&generation, 1}));
  }
  {
    KVRELAY_ASSIGN_OR_RETURN(const GenerationUpdate last,
                             generator_.Run(std::move(generation), cancel, std::move(on_steps)));
    if (options.id.empty()) return absl::OkStatus();
    // The store keeps only KV that it is free to drop.
    if (last.kept->snapshot.can_be_rebuilt()) {
      KVRELAY_RETURN_IF_ERROR(sessions_.Adopt(response, *last.kept));
    }
  }

  response.response = std::make_shared<ResponseTexts>(describe());
  KVRELAY_RETURN_IF_ERROR(CheckSize(ResponseBytes(response)));
  // This takes any earlier copy over from its owner. If that owner is down, the two copies are of
  // one answer, which is better than to fail the stream that has outlived it.
  if (options.may_exist) Find(caller, options.id, cancel).IgnoreError();
  if (cancel.stop_requested()) return CallerCancelled();
  return Annotate(sessions_.table().PutResponse(std::move(response), cancel),
                  Cat("cannot store the response (to do without, ", kDoNotStore, ")"));
}

}  // namespace kvrelay
