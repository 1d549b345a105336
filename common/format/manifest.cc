#include "common/format/manifest.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "common/base/status.h"
#include "common/base/units.h"

namespace kvrelay {
namespace {

constexpr int64_t kMaxKvBytes = int64_t{1} << 50;

absl::Status CheckSizes(const StateLists& lists, const StateManifest& manifest) {
  const KvGeometry& geometry = manifest.geometry;
  const int batch_size = std::ssize(lists.seq_lens);
  absl::Status status = RequireWithin("batch_size", batch_size, 1, kMaxStateSequences);
  status.Update(CheckLayers(geometry));
  status.Update(RequireWithin("page_size", geometry.page_size, 1, kMaxStateTokens));
  KVRELAY_RETURN_IF_ERROR(status);
  status.Update(
      RequireWithin("next_free_page", manifest.num_pages, 0, kMaxPosition / geometry.page_size));
  const int64_t num_slots =
      int64_t{geometry.page_size} * (manifest.is_dense ? batch_size : manifest.num_pages);
  const int64_t state_bytes = batch_size * geometry.StateBytes();  // at most 2^49
  if (num_slots > (kMaxKvBytes - state_bytes) / geometry.TokenBytes())
    status.Update(InvalidArgument("its tensors would take more than ", kMaxKvBytes, " bytes"));
  int64_t num_tokens = 0;
  for (const int length : lists.seq_lens) {
    status.Update(RequireWithin("each of seq_lens", length, 0, kMaxStateTokens));
    num_tokens += length;
  }
  status.Update(RequireWithin("the sum of seq_lens", num_tokens, 0, kMaxStateTokens));

  const auto expect = [&](const char* field, int64_t size, int64_t expected, bool may_be_empty) {
    if (size == expected || (may_be_empty && size == 0)) return;
    status.Update(
        InvalidArgument(field, " has ", size, " entries, and seq_lens calls for ", expected));
  };
  expect("page_indices_per_request", std::ssize(lists.page_tables), batch_size, false);
  expect("tokens", std::ssize(lists.tokens), num_tokens, true);
  expect("next_position", std::ssize(lists.next_position), batch_size, true);
  expect("chats", std::ssize(lists.chats_json), batch_size, true);
  if (manifest.is_dense && HasScales(geometry.dtype)) {
    status.Update(
        InvalidArgument("the dense format holds f32, f16 or bf16, not ", NameOf(geometry.dtype)));
  }
  return status;
}

absl::Status CheckTable(const std::vector<int>& pages, int length, int index,
                        const StateManifest& manifest) {
  if (std::ssize(pages) != CeilDiv(length, manifest.geometry.page_size)) {
    return InvalidArgument("it has ", pages.size(), " pages of ", manifest.geometry.page_size,
                           " for ", length, " tokens");
  }
  std::set<int> seen;
  for (const int page : pages) {
    KVRELAY_RETURN_IF_ERROR(RequireWithin("a page index", page, 0, manifest.num_pages - 1));
    if (!seen.insert(page).second) return InvalidArgument("it has page ", page, " twice");
    if (manifest.is_dense && page != index) {
      return InvalidArgument("in the dense format it must have page ", index, " alone");
    }
  }
  return absl::OkStatus();
}

// Takes the runs of one sequence from the front of `runs`.
absl::StatusOr<Positions> TakePositions(std::span<const Positions::Run>& runs, int length,
                                        std::optional<int> next_position) {
  size_t num_runs = 0;
  int64_t num_covered = 0;
  while (num_covered < length && num_runs < runs.size()) num_covered += runs[num_runs++].count;
  if (num_covered != length) {
    return InvalidArgument("its runs of positions cover ", num_covered, " of its ", length,
                           " tokens");
  }
  const std::span<const Positions::Run> own = runs.first(num_runs);
  runs = runs.subspan(num_runs);
  const int64_t following = own.empty() ? 0 : int64_t{own.back().first} + own.back().count;
  return Positions::FromRuns(own,
                             next_position.value_or(std::min<int64_t>(following, kMaxPosition)));
}

}  // namespace

int64_t KvBytesOf(const StateManifest& manifest) {
  const KvGeometry& geometry = manifest.geometry;
  return int64_t{manifest.num_pages} * geometry.page_size * geometry.TokenBytes() +
         std::ssize(manifest.sequences) * geometry.StateBytes();
}

StateManifest OneSequence(const Fingerprint& fingerprint, const KvGeometry& geometry,
                          std::span<const Token> tokens, const Positions& positions) {
  std::vector<int> pages(CeilDiv(std::ssize(tokens), geometry.page_size));
  std::iota(pages.begin(), pages.end(), 0);
  return {.fingerprint = fingerprint,
          .geometry = geometry,
          .num_pages = static_cast<int>(pages.size()),
          .sequences = {{pages, {tokens.begin(), tokens.end()}, positions}}};
}

StateLists ListsOf(const StateManifest& manifest) {
  StateLists lists;
  for (const StateSequence& sequence : manifest.sequences) {
    lists.page_tables.push_back(sequence.pages);
    lists.seq_lens.push_back(sequence.size());
    lists.tokens.insert(lists.tokens.end(), sequence.tokens.begin(), sequence.tokens.end());
    std::ranges::copy(sequence.positions.Runs(sequence.size()),
                      std::back_inserter(lists.positions));
    lists.next_position.push_back(sequence.positions.At(sequence.size()));
    lists.chats_json.push_back(sequence.chat_json);
  }
  if (std::ranges::all_of(lists.chats_json, &std::string::empty)) lists.chats_json.clear();
  return lists;
}

absl::Status SetFormat(std::string_view format, int version, StateManifest& manifest) {
  if (format != "paged" && format != "dense") {
    return InvalidArgument("not a KV state dict: its format is \"", format,
                           "\", not \"paged\" or \"dense\"");
  }
  KVRELAY_RETURN_IF_ERROR(CheckStateVersion(version));
  manifest.is_dense = format == "dense";
  return absl::OkStatus();
}

absl::Status SetSequences(const StateLists& lists, StateManifest& manifest) {
  KVRELAY_RETURN_IF_ERROR(CheckSizes(lists, manifest));
  std::vector<Positions::Run> plain_runs;
  for (const int length : lists.seq_lens) {
    if (length > 0) plain_runs.push_back({0, length});
  }
  std::span<const Positions::Run> runs = lists.positions.empty() ? plain_runs : lists.positions;
  auto tokens = lists.tokens.begin();

  const auto add = [&](int index) -> absl::Status {
    const int length = lists.seq_lens[index];
    KVRELAY_RETURN_IF_ERROR(CheckTable(lists.page_tables[index], length, index, manifest));
    StateSequence& sequence = manifest.sequences.emplace_back(
        StateSequence{lists.page_tables[index], std::vector<Token>(length, kNoToken)});
    if (!lists.tokens.empty()) {
      std::copy_n(tokens, length, sequence.tokens.begin());
      tokens += length;
    }
    if (!lists.chats_json.empty()) sequence.chat_json = lists.chats_json[index];
    std::optional<int> next;
    if (!lists.next_position.empty()) next = lists.next_position[index];
    KVRELAY_ASSIGN_OR_RETURN(sequence.positions, TakePositions(runs, length, next));
    return absl::OkStatus();
  };
  manifest.sequences.clear();
  for (int index = 0; index < std::ssize(lists.seq_lens); ++index) {
    KVRELAY_RETURN_IF_ERROR(Annotate(add(index), Cat("sequence ", index)));
  }
  if (!runs.empty())
    return InvalidArgument("there are positions for more tokens than seq_lens has");
  return absl::OkStatus();
}

Coverage::Coverage(const StateManifest& manifest)
    : num_slots_(manifest.num_pages * manifest.geometry.page_size),
      dtype_(manifest.geometry.dtype) {
  for (int layer = 0; layer < manifest.geometry.num_layers; ++layer) {
    layers_.push_back({manifest.geometry.ShapeOf(layer)});
  }
  for (int index = 0; index < std::ssize(manifest.sequences); ++index) {
    if (manifest.sequences[index].size() > 0) used_states_.push_back({index, index + 1});
  }
  const int page_size = manifest.geometry.page_size;
  std::map<int, int> fills;
  for (const StateSequence& sequence : manifest.sequences) {
    for (int i = 0; i < std::ssize(sequence.pages); ++i) {
      int& fill = fills[sequence.pages[i]];
      fill = std::max(fill, std::min(page_size, sequence.size() - i * page_size));
    }
  }
  for (const auto& [page, fill] : fills) {
    const int first = page * page_size;
    if (used_slots_.empty() || used_slots_.back().end < first) {
      used_slots_.push_back({first, first});
    }
    used_slots_.back().end += fill;
    num_used_slots_ += fill;
  }
}

std::span<const SlotRange> Coverage::used(int layer) const {
  const LayerShape& shape = layers_[layer].shape;
  if (shape.has_pages()) return used_slots_;
  if (shape.is_recurrent()) return used_states_;
  return {};
}

bool Coverage::Fits(int layer, int first, int count, int64_t size_bytes) const {
  if (layer < 0 || layer >= std::ssize(layers_) || first < layers_[layer].next) return false;
  const LayerShape& shape = layers_[layer].shape;
  const int64_t slot_bytes = shape.SlotBytes(dtype_);
  if (shape.is_recurrent()) {
    return count == 1 && size_bytes == slot_bytes &&
           std::ranges::binary_search(used_states_, first, {}, &SlotRange::begin);
  }
  return shape.has_pages() && count >= 1 && count <= num_slots_ - first &&
         size_bytes / slot_bytes == count && size_bytes % slot_bytes == 0;
}

absl::StatusOr<std::vector<SlotRange>> Coverage::Add(int layer, int first, int count,
                                                     int64_t size_bytes) {
  if (!Fits(layer, first, count, size_bytes)) {
    return Error(absl::StatusCode::kDataLoss, "the chunk of layer ", layer, " at position ", first,
                 " with ", count, " tokens and ", size_bytes,
                 " bytes is out of place or of the wrong size");
  }
  const int end = layers_[layer].next = first + count;
  const std::span<const SlotRange> ranges = used(layer);
  std::vector<SlotRange> parts;
  for (auto range = std::ranges::upper_bound(ranges, first, {}, &SlotRange::end);
       range != ranges.end() && range->begin < end; ++range) {
    parts.push_back({std::max(first, range->begin), std::min(end, range->end)});
    layers_[layer].num_covered += parts.back().size();
  }
  return parts;
}

absl::Status Coverage::CheckComplete() const {
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    const bool has_pages = layers_[layer].shape.has_pages();
    const int64_t num_used = has_pages ? num_used_slots_ : std::ssize(used(layer));
    if (layers_[layer].num_covered == num_used) continue;
    return Error(absl::StatusCode::kDataLoss, "the state dict is truncated: layer ", layer, " has ",
                 layers_[layer].num_covered, " of its ", num_used,
                 has_pages ? " tokens" : " recurrent states");
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
