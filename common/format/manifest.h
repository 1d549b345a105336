// A KV state dict without its tensors. docs/kv-state.md specifies its forms on the wire and on
// disk.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/token.h"
#include "common/format/fingerprint.h"
#include "common/format/layers.h"
#include "common/format/positions.h"
#include "kernels/kv_store.h"

namespace kvrelay {

inline constexpr int kMaxStateSequences = 4096;
inline constexpr int kMaxStateTokens = 1 << 23;  // over all sequences

struct StateSequence {
  std::vector<int> pages;
  std::vector<Token> tokens;  // one for each slot
  Positions positions;
  std::string chat_json;  // may be empty

  int size() const { return static_cast<int>(tokens.size()); }
};

// The KV of a state dict is addressed by slot: page * page_size + the slot in that page. A
// recurrent layer has one slot for each sequence, whose number is the index of that sequence.
struct StateManifest {
  bool is_dense = false;  // sequence i has page i, unless it is empty
  std::optional<Fingerprint> fingerprint;
  KvGeometry geometry;
  int num_pages = 0;
  std::vector<StateSequence> sequences;
  bool derived_from_tokens = false;

  const char* format() const { return is_dense ? "dense" : "paged"; }
};

// The size of all pages and all recurrent states of a valid manifest, in its type.
int64_t KvBytesOf(const StateManifest& manifest);

// A paged state dict of one sequence, in the pages from 0 on.
StateManifest OneSequence(const Fingerprint& fingerprint, const KvGeometry& geometry,
                          std::span<const Token> tokens, const Positions& positions);

// The lists of a manifest as the wire and files hold them, sequence after sequence.
struct StateLists {
  std::vector<std::vector<int>> page_tables;
  std::vector<int> seq_lens;
  std::vector<Token> tokens;              // empty if they are not known
  std::vector<Positions::Run> positions;  // empty if they count from 0
  std::vector<int> next_position;         // may be empty
  std::vector<std::string> chats_json;    // may be empty
};

StateLists ListsOf(const StateManifest& manifest);

// Sets `is_dense`, or refuses a format or a version that is not ours.
absl::Status SetFormat(std::string_view format, int version, StateManifest& manifest);

// Fills the sequences of a manifest whose other fields are set, and validates the whole of it.
absl::Status SetSequences(const StateLists& lists, StateManifest& manifest);

// Checks that chunks come as kv_state.proto says, and that they leave nothing out.
class Coverage {
 public:
  explicit Coverage(const StateManifest& manifest);

  // Checks one chunk's place and size. Returns the parts of it that some sequence uses. In a
  // recurrent layer, `first` is the index of a sequence that is not empty, and `count` is 1.
  absl::StatusOr<std::vector<SlotRange>> Add(int layer, int first, int count, int64_t size_bytes);
  absl::Status CheckComplete() const;

  // The slots of `layer` that some sequence uses, in ascending order. A recurrent layer has a range
  // of one slot for each sequence that is not empty, and a layer that keeps nothing has none.
  std::span<const SlotRange> used(int layer) const;

 private:
  struct Layer {
    LayerShape shape;
    int next = 0;
    int num_covered = 0;
  };

  bool Fits(int layer, int first, int count, int64_t size_bytes) const;

  const int num_slots_;  // in the pages
  const DType dtype_;
  int num_used_slots_ = 0;
  std::vector<SlotRange> used_slots_;
  std::vector<SlotRange> used_states_;
  std::vector<Layer> layers_;
};

}  // namespace kvrelay
