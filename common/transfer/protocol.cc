#include "common/transfer/protocol.h"

#include <absl/strings/str_join.h>
#include <xxhash.h>
// Where the library has it, this points XXH3's names at versions that pick the widest vectors.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include <algorithm>
#include <bit>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/rpc/convert.h"

namespace kvrelay {
namespace {

static_assert(std::endian::native == std::endian::little, "payloads are copied as they are");

constexpr char kFormat[] = "paged";
constexpr int kFormatVersion = 1;
constexpr char kLayout[] = "NHD";

}  // namespace

absl::Status CheckFingerprints(const Fingerprint& prefill, const Fingerprint& decode) {
  std::vector<std::string> differences;
  const auto compare = [&](const char* name, std::string Fingerprint::*field) {
    if (prefill.*field == decode.*field) return;
    differences.push_back(
        Cat(name, " (prefill has ", prefill.*field, "; decode has ", decode.*field, ")"));
  };
  compare("architecture", &Fingerprint::architecture);
  compare("shapes", &Fingerprint::shapes);
  compare("rope", &Fingerprint::rope);
  compare("weights", &Fingerprint::weights);
  compare("quantization", &Fingerprint::quantization);
  if (differences.empty()) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, "the workers' models differ in ",
               absl::StrJoin(differences, " and "),
               "; start both with the same --model and --weights");
}

DType Smaller(const KvGeometry& geometry, DType preferred, DType other) {
  return geometry.SlotBytes(other) < geometry.SlotBytes(preferred) ? other : preferred;
}

v1::KvManifest MakeManifest(const Fingerprint& fingerprint, const KvGeometry& geometry,
                            DType wire_dtype, std::span<const Token> tokens) {
  const int num_tokens = std::ssize(tokens);
  v1::KvManifest manifest;
  manifest.set_format(kFormat);
  manifest.set_version(kFormatVersion);
  *manifest.mutable_fingerprint() = ToProto(fingerprint);
  manifest.set_batch_size(1);
  manifest.set_num_layers(geometry.num_layers);
  manifest.set_num_heads(geometry.num_heads);
  manifest.set_head_dim(geometry.head_dim);
  manifest.set_page_size(geometry.page_size);
  manifest.set_kv_layout(kLayout);
  manifest.set_dtype(ToProto(wire_dtype));

  manifest.set_next_free_page(CeilDiv(num_tokens, geometry.page_size));
  v1::PageTable& table = *manifest.add_page_indices_per_request();
  for (int page = 0; page < manifest.next_free_page(); ++page) table.add_pages(page);
  manifest.add_seq_lens(num_tokens);

  manifest.mutable_tokens()->Add(tokens.begin(), tokens.end());
  if (num_tokens > 0) manifest.add_positions()->set_count(num_tokens);
  manifest.add_next_position(num_tokens);
  manifest.set_derived_from_tokens(true);
  return manifest;
}

absl::StatusOr<DType> CheckManifest(const v1::KvManifest& manifest, const Fingerprint& fingerprint,
                                    const KvGeometry& geometry, std::span<const Token> tokens) {
  KVRELAY_RETURN_IF_ERROR(CheckFingerprints(FromProto(manifest.fingerprint()), fingerprint));
  absl::Status status;
  const auto expect = [&](const char* field, const auto& value, const auto& expected) {
    if (value == expected) return;
    status.Update(Error(absl::StatusCode::kFailedPrecondition, "the manifest's ", field, " is ",
                        value, ", not ", expected));
  };
  expect("format", manifest.format(), kFormat);
  expect("version", manifest.version(), kFormatVersion);
  expect("kv_layout", manifest.kv_layout(), kLayout);
  expect("batch_size", manifest.batch_size(), 1);
  expect("num_layers", manifest.num_layers(), geometry.num_layers);
  expect("num_heads", manifest.num_heads(), geometry.num_heads);
  expect("head_dim", manifest.head_dim(), geometry.head_dim);
  expect("seq_lens", absl::StrJoin(manifest.seq_lens(), ","), Cat(tokens.size()));
  KVRELAY_RETURN_IF_ERROR(status);
  if (!manifest.derived_from_tokens() || !std::ranges::equal(manifest.tokens(), tokens)) {
    return absl::FailedPreconditionError("the manifest describes other tokens than were asked for");
  }
  return FromProto(manifest.dtype());
}

int ChunkTokens(int first, int end, int max_tokens) {
  constexpr int kStripTokens = 16;
  if (end - first <= max_tokens) return end - first;
  const int count = CeilDiv(end - first, CeilDiv(end - first, max_tokens));
  return count > kStripTokens ? count - (first + count) % kStripTokens : count;
}

uint64_t ChunkChecksum(const v1::KvChunk& header, std::span<const char> payload) {
  const int32_t address[] = {header.layer(), header.first_head(), header.num_heads(),
                             header.first_position(), header.num_tokens()};
  return XXH3_64bits_withSeed(payload.data(), payload.size(), XXH3_64bits(address, sizeof address));
}

v1::KvChunk GatherChunk(const KvStore& store, const KvSlots& slots, DType wire_dtype,
                        const Staged& payload) {
  store.Gather(slots, wire_dtype, payload.data.get());
  v1::KvChunk header;
  header.set_layer(slots.layer);
  header.set_first_head(0);
  header.set_num_heads(store.geometry().num_heads);
  header.set_first_position(slots.first);
  header.set_num_tokens(slots.count);
  header.set_checksum(ChunkChecksum(header, payload.bytes()));
  return header;
}

absl::Status ScatterChunk(const v1::KvChunk& chunk, DType wire_dtype, const PageLoan& pages) {
  const KvGeometry& geometry = pages.store().geometry();
  const auto damaged = [&](const char* how) {
    return Error(absl::StatusCode::kDataLoss, "the chunk of layer ", chunk.layer(), " at position ",
                 chunk.first_position(), " ", how);
  };
  if (chunk.first_head() != 0 || chunk.num_heads() != geometry.num_heads) {
    return damaged("does not hold every head");
  }
  if (std::ssize(chunk.payload()) != chunk.num_tokens() * geometry.SlotBytes(wire_dtype)) {
    return damaged("has the wrong size");
  }
  if (chunk.checksum() != ChunkChecksum(chunk, chunk.payload())) {
    return damaged("fails its checksum");
  }
  pages.store().Scatter(pages.Slots(chunk.layer(), chunk.first_position(), chunk.num_tokens()),
                        wire_dtype, chunk.payload().data());
  return absl::OkStatus();
}

}  // namespace kvrelay
