#pragma once

#include <thread>

#include "decode_service/sessions/session_edits.h"
#include "decode_service/sessions/session_export.h"
#include "decode_service/sessions/session_import.h"
#include "tests/decode_service/sessions/slot_model.h"

namespace kvrelay::test {

struct RigOptions {
  int num_pages = 64;
  int page_size = 4;
  DType dtype = DType::kF32;
  SessionOptions sessions;
  // Uses the contiguous layout with few extents, in memory that loses its contents on release.
  bool is_contiguous = false;
  bool is_hybrid = false;
  bool frees_window_pages = false;
};

// A state dict in memory.
struct Exported {
  struct Block {
    int layer;
    SlotRange slots;
    std::string bytes;
  };

  StateManifest manifest;
  std::vector<Block> blocks;
};

// Sessions over a running engine and a SlotModel. Its KV manager checks at the end that no page is
// held. Methods that return no status expect success.
class SessionRig {
 public:
  explicit SessionRig(const RigOptions& options = {});

  Sessions& sessions() { return *sessions_; }
  bool is_hybrid() const { return model_.info().is_hybrid(); }
  EngineStats stats();

  std::string Create(const std::string& name = "");
  std::string Fork(const std::string& id, std::optional<int> length = {});
  void Delete(const std::string& id);
  // Appends `prompt` and `count` greedy tokens, and returns those.
  absl::StatusOr<std::vector<Token>> Turn(const std::string& id, const std::vector<Token>& prompt,
                                          int count, std::optional<Window> window = {});
  void Truncate(const std::string& id, int length);
  absl::Status Edit(const std::string& id, const absl::StatusOr<KvEdit>& edit);

  Exported Export(const std::vector<std::string>& ids, const ExportFormat& format = {});
  absl::StatusOr<std::vector<std::string>> Import(const Exported& state,
                                                  const ImportTarget& target = {});

  Footprint Locate(const std::string& id);
  void FillFreePagesWithNan();
  // Evicts every session, by taking all pages for a moment.
  void EvictAll();

  // Values must be equal, and keys within `tolerance`.
  void ExpectHolds(const std::string& id, const DenseSession& expected, double tolerance = 1e-4);

 private:
  void FillWithNan(int num_pages);

  SlotModel model_;
  const std::unique_ptr<Backend> backend_;
  const std::unique_ptr<KvStore> store_;
  Engine engine_;
  std::jthread thread_;
  const std::unique_ptr<Sessions> sessions_;
};

}  // namespace kvrelay::test
