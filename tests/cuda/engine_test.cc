// The engine on the emulated GPU, against the same engine without drafts and with all its memory.
#include "common/engine/engine.h"
#include "common/engine/kv_export.h"
#include "common/engine/kv_source.h"
#include "common/runtime/model_loader.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/common/engine/requests.h"
#include "tests/cuda/emulation/device.h"
#include "tests/support/files.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

class GpuEngine {
 public:
  // Its draft model is the model in int4, whose runners-up are often what is accepted.
  GpuEngine(int max_drafts, int num_pages, PoolLayout layout = {}) {
    const EngineOptions options{.max_context = 32,
                                .budget = {.max_batch = 1},
                                .max_drafts = max_drafts,
                                .ignores_draft_costs = true};
    for (Model* model : {model_.get(), draft_.get()}) {
      model->Reserve(options.LargestPass(model->info(), 16));
    }
    KvGeometry geometry = model_->info().Geometry(16, DType::kF16);
    draft_store_ = backend_->CreateKvStore(geometry, 8);
    geometry.layout = layout;
    store_ = backend_->CreateKvStore(geometry, num_pages);
    engine_.emplace(*model_, *store_, options, DraftModel{*draft_, *draft_store_});
    EXPECT_OK(engine_->WarmUp());
    engine_->ReleaseMemory();
    Drain();
  }

  Engine& operator*() { return *engine_; }
  Engine* operator->() { return &*engine_; }

  void Start(KvSource* source = nullptr) {
    const auto sink = [this](const RequestUpdate& update) {
      for (const OutputToken& each : update.tokens) tokens.push_back(each.token);
    };
    Request request = Generating(SomeTokens(12), /*max_tokens=*/14);
    request.input.source = source;
    EXPECT_OK(engine_->Submit(std::move(request), sink));
  }

  const std::vector<Token>& Drain() {
    while (engine_->Step()) {
    }
    return tokens;
  }

  std::vector<Token> tokens;

 private:
  const std::filesystem::path folder_ = SourcePath("models/tiny");
  const std::unique_ptr<Backend> backend_ = CreateCudaBackend(0).backend;
  const std::unique_ptr<Model> model_ = LoadModel(folder_, *backend_).value();
  const std::unique_ptr<Model> draft_ =
      LoadModel(folder_, *backend_, {WeightFormat::kInt4}).value();
  std::unique_ptr<KvStore> store_;
  std::unique_ptr<KvStore> draft_store_;
  std::optional<Engine> engine_;
};

std::vector<Token> PlainTokens() {
  GpuEngine plain(0, 8);
  plain.Start();
  EXPECT_EQ(plain.Drain().size(), 14);
  return plain.tokens;
}

size_t SwapFreeBytes(size_t size_bytes) {
  const auto lock = emulation::Lock();
  return std::exchange(emulation::FreeBytes(), size_bytes);
}

TEST(GpuEngineTest, TreesOfDraftsChangeNoTokenAndAllocateNothing) {
  const std::vector<Token> expected = PlainTokens();
  for (const PoolLayout layout : {PoolLayout{}, {4, 8, false}}) {
    GpuEngine engine(6, 8, layout);
    const int64_t num_allocations = emulation::counts.num_allocations;
    const int64_t num_replays = emulation::counts.num_graph_launches;
    engine.Start();
    EXPECT_EQ(engine.Drain(), expected);
    EXPECT_GT(emulation::counts.num_graph_launches, num_replays);
    EXPECT_EQ(emulation::counts.num_allocations, num_allocations);
    EXPECT_GT(engine->stats().totals.num_accepted_tokens, 4);
  }
}

// Computes the first layer of a prompt on one engine, and leaves the others to the caller's.
class FirstLayerSource final : public KvSource {
 public:
  explicit FirstLayerSource(GpuEngine& engine) : engine_(engine) {}

  int min_tokens() const override { return 1; }

  void Fetch(KvImport import, Done done) override {
    const int num_tokens = std::ssize(import.tokens);
    const auto work =
        KvExport::Start(*engine_, {.tokens = import.tokens, .layers = {0, 1}}).value();
    engine_.Drain();
    Residuals residuals = work->Await(0, Clock::now()).residuals;
    const KvGeometry& geometry = engine_->geometry();
    std::string kv(num_tokens * geometry.SlotBytes(geometry.dtype), '\0');
    work->pages().store().Gather(work->pages().Slots(0, 0, num_tokens), geometry.dtype, kv.data());
    import.pages.store().Scatter(import.pages.Slots(0, 0, num_tokens), geometry.dtype, kv.data());
    import.add_residuals(std::move(residuals));
    finish = [done = std::move(done), num_tokens]() mutable { done({.num_tokens = num_tokens}); };
  }

  absl::AnyInvocable<void()> finish;

 private:
  GpuEngine& engine_;
};

TEST(GpuEngineTest, SharingAPromptChangesNoToken) {
  GpuEngine first(0, 8), second(0, 8);
  FirstLayerSource source(first);
  second.Start(&source);
  EXPECT_THAT(second.Drain(), ::testing::IsEmpty());
  source.finish();
  EXPECT_EQ(second.Drain(), PlainTokens());
}

TEST(GpuEngineTest, APoolLargerThanTheDeviceWaitsForMemoryUsesItAndGivesItBack) {
  GpuEngine engine(0, /*num_pages=*/1 << 21);  // 24 GiB
  const size_t free_bytes = SwapFreeBytes(0);
  engine.Start();
  EXPECT_THAT(engine.Drain(), ::testing::IsEmpty());
  SwapFreeBytes(free_bytes);
  EXPECT_EQ(engine.Drain(), PlainTokens());
  EXPECT_GT(engine->stats().committed_bytes, 0);
  engine->ReleaseMemory();
  engine.Drain();
  EXPECT_EQ(SwapFreeBytes(free_bytes), free_bytes);
}

TEST(GpuEngineTest, ADeviceWithoutVirtualMemoryGetsItsWholePoolAtOnce) {
  const std::vector<Token> expected = PlainTokens();
  emulation::has_virtual_memory = false;
  EXPECT_THROW(GpuEngine(0, /*num_pages=*/1 << 21), std::bad_alloc);
  GpuEngine engine(0, 8);
  emulation::has_virtual_memory = true;
  engine.Start();
  EXPECT_EQ(engine.Drain(), expected);
}

}  // namespace
}  // namespace kvrelay::test
