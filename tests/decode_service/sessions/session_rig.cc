#include "tests/decode_service/sessions/session_rig.h"

#include <cstring>
#include <limits>

#include "common/kv/page_allocator.h"
#include "common/runtime/layered_kv_store.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/common/transfer/run_request.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

const Tokenizer& TestTokenizer() {
  static const auto tokenizer = Tokenizer::Load(DataPath("tokenizers/byte_level")).value();
  return *tokenizer;
}

KvGeometry GeometryOf(const ModelInfo& model, const RigOptions& options) {
  KvGeometry geometry = model.Geometry(options.page_size, options.dtype);
  if (!options.is_contiguous) return geometry;
  geometry.layout =
      ContiguousLayout(PoolShares::Of(geometry, options.num_pages).MaxPages(options.num_pages),
                       options.page_size, model.max_context,
                       /*max_batch=*/1, /*is_by_layer=*/true)
          .value();
  return geometry;
}

}  // namespace

SessionRig::SessionRig(const RigOptions& options)
    : model_(options.is_hybrid, options.frees_window_pages),
      backend_(options.is_contiguous ? CreateCpuBackend({}).backend : CreateReferenceBackend()),
      store_(CreateKvStore(*backend_, {}, GeometryOf(model_.info(), options), options.num_pages)),
      engine_(model_, *store_, {.budget = {.prefill_chunk = 7}}),
      thread_([this](const std::stop_token& stop) { engine_.Run(stop); }),
      sessions_(
          Sessions::Open(engine_, TestTokenizer(), /*source=*/nullptr, options.sessions).value()) {}

EngineStats SessionRig::stats() {
  // The first wait ends within a step, and the second after that step has published its figures.
  for (int i = 0; i < 2; ++i) engine_.AwaitStep();
  return engine_.stats();
}

std::string SessionRig::Create(const std::string& name) {
  return sessions_->table().Add(sessions_->Blank(name, {})).value()->id;
}

std::string SessionRig::Fork(const std::string& id, std::optional<int> length) {
  Session fork = *sessions_->table().Find({id}).value();
  fork.name.clear();
  EXPECT_OK(sessions_->Truncate(fork, length.value_or(fork.snapshot->size())));
  return sessions_->table().Add(std::move(fork)).value()->id;
}

void SessionRig::Delete(const std::string& id) {
  EXPECT_OK(sessions_->table().Acquire({id}, {}).value().Remove());
}

absl::StatusOr<std::vector<Token>> SessionRig::Turn(const std::string& id,
                                                    const std::vector<Token>& prompt, int count,
                                                    std::optional<Window> window) {
  KVRELAY_ASSIGN_OR_RETURN(SessionTable::Claim claim, sessions_->table().Acquire({id}, {}));
  Session next = claim.session();
  Request request{.input = {.tokens = next.snapshot->tokens},
                  .task = count > 0 ? Task(Greedy(count)) : Task(FillTask{}),
                  .window = window};
  request.input.tokens.insert(request.input.tokens.end(), prompt.begin(), prompt.end());
  KVRELAY_RETURN_IF_ERROR(sessions_->SetHistory(next, next.snapshot->size(), request));
  std::vector<Token> output;
  const auto on_token = [&](const OutputToken& each) { output.push_back(each.token); };
  KVRELAY_ASSIGN_OR_RETURN(const RequestUpdate last,
                           RunRequest(engine_, std::move(request), on_token));
  KVRELAY_RETURN_IF_ERROR(sessions_->Adopt(next, *last.kept));
  KVRELAY_RETURN_IF_ERROR(claim.Commit(std::move(next)).status());
  return output;
}

void SessionRig::Truncate(const std::string& id, int length) {
  SessionTable::Claim claim = sessions_->table().Acquire({id}, {}).value();
  Session next = claim.session();
  ASSERT_OK(sessions_->Truncate(next, length));
  ASSERT_OK(claim.Commit(std::move(next)).status());
}

absl::Status SessionRig::Edit(const std::string& id, const absl::StatusOr<KvEdit>& edit) {
  KVRELAY_RETURN_IF_ERROR(edit.status());
  KVRELAY_ASSIGN_OR_RETURN(SessionTable::Claim claim, sessions_->table().Acquire({id}, {}));
  Session next = claim.session();
  KVRELAY_RETURN_IF_ERROR(sessions_->Edit(next, *edit, {}));
  return claim.Commit(std::move(next)).status();
}

Exported SessionRig::Export(const std::vector<std::string>& ids, const ExportFormat& format) {
  const SessionExport source = SessionExport::Begin(*sessions_, ids, format).value();
  Exported state{source.manifest()};
  const auto keep = [&](int layer, SlotRange slots, std::string& block) {
    state.blocks.push_back({layer, slots, block});
    return absl::OkStatus();
  };
  EXPECT_OK(source.Read(keep, {}));
  return state;
}

absl::StatusOr<std::vector<std::string>> SessionRig::Import(const Exported& state,
                                                            const ImportTarget& target) {
  KVRELAY_ASSIGN_OR_RETURN(const auto import,
                           SessionImport::Begin(*sessions_, state.manifest, target, {}));
  for (const auto& [layer, slots, bytes] : state.blocks) {
    KVRELAY_RETURN_IF_ERROR(import->Write(layer, slots.begin, slots.size(), bytes));
  }
  KVRELAY_RETURN_IF_ERROR(import->LoadKv({}));
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<SessionPtr> imported, import->Commit({}));
  std::vector<std::string> ids;
  ids.reserve(imported.size());
  for (const SessionPtr& session : imported) ids.push_back(session->id);
  return ids;
}

Footprint SessionRig::Locate(const std::string& id) {
  return sessions_->Locate(*sessions_->table().Find({id}).value());
}

void SessionRig::FillWithNan(int num_pages) {
  num_pages = std::max(0, num_pages - engine_.limits().pages_per_state());
  const PinnedPages pages = engine_.ReservePages(num_pages, {}).value();
  const int num_slots = num_pages * engine_.limits().page_size;
  const std::vector<float> nans(num_slots * 8 + SlotModel::State().size(),
                                std::numeric_limits<float>::quiet_NaN());
  for (int layer = 0; layer < kSlotLayers; ++layer) {
    store_->Scatter(pages.Slots(layer, 0, num_slots), DType::kF32, nans.data());
  }
  if (is_hybrid() && num_pages > 0)
    store_->Scatter(pages.FinalState(kSlotLayers), DType::kF32, nans.data());
}

void SessionRig::FillFreePagesWithNan() { FillWithNan(stats().pages.num_free); }
void SessionRig::EvictAll() { FillWithNan(engine_.limits().num_pages); }

void SessionRig::ExpectHolds(const std::string& id, const DenseSession& expected,
                             double tolerance) {
  const Exported state = Export({id}, {.dtype = DType::kF32});
  const StateSequence& sequence = state.manifest.sequences[0];
  ASSERT_EQ(sequence.size(), expected.size());
  ASSERT_EQ(sequence.positions.At(sequence.size()), expected.next_position);
  int num_checked = 0, num_states = 0;
  for (const auto& [layer, slots, bytes] : state.blocks) {
    if (layer == kSlotLayers) {
      SlotModel::State recurrent;
      std::memcpy(&recurrent, bytes.data(), sizeof recurrent);
      EXPECT_EQ(recurrent[0], Digest(expected.Values(0)));
      ++num_states;
      continue;
    }
    std::vector<Head> heads(2 * slots.size());
    std::memcpy(heads.data(), bytes.data(), bytes.size());
    for (int i = 0; i < slots.size(); ++i, ++num_checked) {
      const int index = slots.begin + i;
      const DenseSession::Slot& slot = expected.slots[index];
      ASSERT_EQ(sequence.tokens[index], slot.token) << index;
      ASSERT_EQ(sequence.positions.At(index), slot.position) << index;
      ASSERT_EQ(heads[slots.size() + i], slot.values[layer]) << index;
      const Head key = KeyOf(slot.token, layer, slot.position);
      for (int d = 0; d < 4; ++d) ASSERT_NEAR(heads[i][d], key[d], tolerance) << index;
    }
  }
  EXPECT_EQ(num_checked, kSlotLayers * expected.size());
  EXPECT_EQ(num_states, is_hybrid() && expected.size() > 0 ? 1 : 0);
}

}  // namespace kvrelay::test
