// The input is a KvManifest, as an import brings it.
#include <algorithm>

#include "common/format/relayout.h"
#include "common/net/state_proto.h"
#include "decode_service/sessions/transcript.h"
#include "tests/fuzz/fuzz.h"

namespace kvrelay::test {
namespace {

constexpr int kPoolPageSize = 3;
// A few bytes can describe millions of tokens, which would only slow the search.
constexpr int kMaxTokens = 1000;

void CheckChat(const std::string& json) {
  const absl::StatusOr<Transcript> chat = Transcript::FromJson(json);
  if (!chat.ok()) return;
  for (const auto& message : chat->messages) KVRELAY_CHECK(message.first_token >= 0);
  KVRELAY_CHECK(Transcript::FromJson(chat->ToJson()).value().ToJson() == chat->ToJson());
}

// Every slot in use, sent once, completes the state dict.
void CheckCoverage(const StateManifest& manifest) {
  const KvGeometry& geometry = manifest.geometry;
  const bool is_empty = std::ranges::max(manifest.sequences, {}, &StateSequence::size).size() == 0;
  Coverage coverage(manifest);
  KVRELAY_CHECK(coverage.CheckComplete().ok() == is_empty);
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    for (const SlotRange slots : coverage.used(layer)) {
      const int64_t size_bytes = slots.size() * geometry.ShapeOf(layer).SlotBytes(geometry.dtype);
      KVRELAY_CHECK(coverage.Add(layer, slots.begin, slots.size(), size_bytes).ok());
    }
  }
  KVRELAY_CHECK(coverage.CheckComplete().ok());
}

}  // namespace

void Fuzz(std::string_view input) {
  const google::protobuf::LogSilencer silencer;
  v1::KvManifest proto;
  if (!proto.ParseFromArray(input.data(), input.size())) return;
  const absl::StatusOr<StateManifest> manifest = FromProto(proto);
  if (!manifest.ok()) return;
  std::vector<PagedSequence> sequences;
  for (const StateSequence& sequence : manifest->sequences) {
    if (sequence.size() > kMaxTokens) return;
    sequences.push_back({sequence.pages, sequence.size()});
    CheckChat(sequence.chat_json);
  }
  CheckCoverage(*manifest);
  for (const Relayout::Piece& piece :
       SharePages(sequences, manifest->geometry.page_size, kPoolPageSize).pieces) {
    KVRELAY_CHECK(piece.first_token + piece.count <= sequences[piece.sequence].num_tokens);
  }
  const v1::KvManifest again = ToProto(*manifest);
  KVRELAY_CHECK(ToProto(FromProto(again).value()).SerializeAsString() == again.SerializeAsString());
}

}  // namespace kvrelay::test
