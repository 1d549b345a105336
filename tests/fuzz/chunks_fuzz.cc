// The input is a byte that picks the wire's type and the cache's, and then KvChunks, each after a
// byte with its size. They go to both readers of chunks: a hand-off's and an import's.
#include "common/kv/kv_manager.h"
#include "common/transfer/protocol.h"
#include "kernels/reference/reference_backend.h"
#include "tests/fuzz/fuzz.h"

namespace kvrelay::test {
namespace {

constexpr DType kTypes[] = {DType::kF32, DType::kF16, DType::kBF16, DType::kInt8};
constexpr int kNumPages = 3;
constexpr int kPageSize = 4;
constexpr SlotRange kExpected = {2, 11};

uint8_t TakeByte(std::string_view& input) {
  const uint8_t byte = input.front();
  input.remove_prefix(1);
  return byte;
}

// A chunk without a checksum gets the right one, which no mutation would find.
std::vector<v1::KvChunk> ChunksOf(std::string_view input) {
  std::vector<v1::KvChunk> chunks;
  while (!input.empty()) {
    const size_t wanted = TakeByte(input), size = std::min(wanted, input.size());
    v1::KvChunk chunk;
    if (!chunk.ParseFromArray(input.data(), size)) break;
    input.remove_prefix(size);
    if (chunk.checksum() == 0) chunk.set_checksum(ChunkChecksum(chunk, chunk.payload()));
    chunks.push_back(chunk);
  }
  return chunks;
}

std::string Contents(const PinnedPages& pages, int layer, SlotRange slots) {
  const KvGeometry& geometry = pages.store().geometry();
  std::string bytes(slots.size() * geometry.ShapeOf(layer).SlotBytes(geometry.dtype), 0);
  pages.store().Gather(pages.Slots(layer, slots.begin, slots.size()), geometry.dtype, bytes.data());
  return bytes;
}

void HandOff(std::span<const v1::KvChunk> chunks, const KvGeometry& geometry, DType wire_dtype) {
  static const std::unique_ptr<Backend> backend = CreateReferenceBackend();
  const std::unique_ptr<KvStore> store = backend->CreateKvStore(geometry, kNumPages);
  KvManager kv({.num_pages = kNumPages, .page_size = kPageSize});
  TaskQueue tasks;
  const auto table = std::make_shared<PageTable>(kv.NewTable());
  KVRELAY_CHECK(table->Reserve(kNumPages * kPageSize) == Grant::kOk);
  const PinnedPages pages(table, *store, tasks);

  ChunkSink sink(pages, kExpected);
  for (const v1::KvChunk& chunk : chunks) {
    if (!sink.Take(chunk, wire_dtype).ok()) continue;
    const SlotRange slots = {chunk.first_position(), chunk.first_position() + chunk.num_tokens()};
    KVRELAY_CHECK(slots.begin >= kExpected.begin && slots.end <= kExpected.end);
    KVRELAY_CHECK(wire_dtype != geometry.dtype ||
                  Contents(pages, chunk.layer(), slots) == chunk.payload());
  }
}

// An import gets two more layers than a hand-off: a recurrent one, and one that keeps nothing.
void Import(std::span<const v1::KvChunk> chunks, KvGeometry geometry) {
  geometry.SetLayers(
      {geometry.ShapeOf(0), geometry.ShapeOf(1), {.recurrent = {1, 1, 2, 1, 2}}, {}});
  StateManifest manifest{.geometry = geometry, .num_pages = kNumPages};
  KVRELAY_CHECK(SetSequences({.page_tables = {{2, 0}, {1}}, .seq_lens = {7, 2}}, manifest).ok());
  Coverage coverage(manifest);
  for (const v1::KvChunk& chunk : chunks) {
    const auto parts = coverage.Add(chunk.layer(), chunk.first_position(), chunk.num_tokens(),
                                    std::ssize(chunk.payload()));
    for (const SlotRange part : parts.value_or(std::vector<SlotRange>())) {
      KVRELAY_CHECK(part.begin >= chunk.first_position() && part.end <= kNumPages * kPageSize);
      const int64_t slot_bytes = geometry.ShapeOf(chunk.layer()).SlotBytes(geometry.dtype);
      KVRELAY_CHECK((part.end - chunk.first_position()) * slot_bytes <=
                    std::ssize(chunk.payload()));
    }
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  if (input.empty()) return;
  const uint8_t types = TakeByte(input);
  const std::vector<v1::KvChunk> chunks = ChunksOf(input);
  const DType wire_dtype = kTypes[types % 4];
  KvGeometry geometry{.num_layers = 2, .num_heads = 1, .head_dim = 2, .page_size = kPageSize};
  geometry.dtype = wire_dtype;
  Import(chunks, geometry);
  geometry.dtype = kTypes[types / 4 % 4];
  HandOff(chunks, geometry, wire_dtype);
}

}  // namespace kvrelay::test
