#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <random>
#include <set>

#include "common/engine/engine.h"
#include "common/engine/kv_source.h"
#include "common/engine/validate.h"
#include "common/kv/page_allocator.h"
#include "common/runtime/layered_kv_store.h"
#include "kernels/reference/reference_backend.h"
#include "tests/common/engine/chain_model.h"
#include "tests/common/engine/requests.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {

inline constexpr int kPageSize = 4;

struct Answer {
  std::vector<Token> prompt;
  std::vector<std::vector<Token>> choices;
  RequestUpdate last;
  std::atomic<bool> has_ended = false;
  std::stop_source cancel;
  SlidingWindow window;  // The model's.
};

// A store that counts a page's memory as a unit, and may run short of it. A page that loses its
// memory loses its contents.
class MeteredStore final : public KvStore {
 public:
  explicit MeteredStore(std::shared_ptr<KvStore> inner) : inner_(std::move(inner)) {
    if (KvStore* const window_store = inner_->window_store()) {
      window = std::make_unique<MeteredStore>(std::shared_ptr<KvStore>(inner_, window_store));
    }
  }

  KvStore* window_store() override { return window.get(); }
  const KvGeometry& geometry() const override { return inner_->geometry(); }
  int num_pages() const override { return inner_->num_pages(); }
  void CopyPage(PageId from, PageId to) override {
    EXPECT_TRUE(committed.contains(from) && committed.contains(to));
    inner_->CopyPage(from, to);
  }
  void Rewrite(const KvRewrite& rewrite) override { inner_->Rewrite(rewrite); }
  void Gather(const KvSlots& slots, DType dtype, void* host) const override {
    inner_->Gather(slots, dtype, host);
  }
  void Scatter(const KvSlots& slots, DType dtype, const void* host) override {
    if (!Owns(slots.layer)) return window->Scatter(slots, dtype, host);
    const std::lock_guard lock(mutex_);
    const bool is_state = geometry().ShapeOf(slots.layer).is_recurrent();
    for (const PageId id : slots.TouchedPages(kPageSize)) {
      EXPECT_TRUE((is_state ? committed_states : committed).contains(id));
    }
    inner_->Scatter(slots, dtype, host);
  }

  bool Commit(PageId page) override {
    const std::lock_guard lock(mutex_);
    if (committed.size() < capacity) committed.insert(page);
    most_committed = std::max(most_committed, committed.size());
    num_refusals += !committed.contains(page);
    return committed.contains(page);
  }
  void Prepare(PageId page) override { prepared.insert(page); }
  void Discard(std::span<const PageId> pages) override {
    const std::lock_guard lock(mutex_);
    const std::vector<float> junk(4 * kPageSize, 299);
    for (const PageId page : pages) {
      if (committed.erase(page) == 0) continue;
      for (int layer = 0; layer < ChainModel::kNumLayers; ++layer) {
        if (!geometry().ShapeOf(layer).has_pages() || !Owns(layer)) continue;
        inner_->Scatter({{&page, 1}, layer, 0, kPageSize}, DType::kF32, junk.data());
      }
    }
  }
  bool CommitState(StateId state) override {
    const std::lock_guard lock(mutex_);
    if (committed_states.size() < state_capacity) committed_states.insert(state);
    num_refusals += !committed_states.contains(state);
    return committed_states.contains(state);
  }
  void DiscardStates(std::span<const StateId> states) override {
    const std::lock_guard lock(mutex_);
    const std::vector<float> junk(ChainModel::kStateShape.num_floats(), 299);
    for (const StateId state : states) {
      if (committed_states.erase(state) == 0) continue;
      inner_->Scatter({{&state, 1}, 0, 0, 1}, DType::kF32, junk.data());
    }
  }
  int64_t committed_bytes() const override {
    const int64_t num_window_pages = window ? std::ssize(window->committed) : 0;
    return std::ssize(committed) * geometry().PageBytes() +
           (num_window_pages - std::ssize(committed)) * geometry().WindowPageBytes() +
           std::ssize(committed_states) * geometry().StateBytes();
  }

  size_t capacity = SIZE_MAX;
  size_t state_capacity = SIZE_MAX;
  size_t most_committed = 0;
  int num_refusals = 0;
  std::set<PageId> committed;
  std::set<StateId> committed_states;
  std::set<PageId> prepared;
  std::unique_ptr<MeteredStore> window;

 private:
  bool Owns(int layer) const {
    return geometry().window.Contains(layer) == (geometry().window.size > 0 && !window);
  }

  const std::shared_ptr<KvStore> inner_;
  std::mutex mutex_;  // A transfer may scatter while the engine changes `committed`.
};

struct RigExtras {
  bool is_contiguous = false;
  std::optional<int> draft_error_period;  // If set, the engine has a draft model.
  bool is_hybrid = false;
  SlidingWindow window = {};
};

// An engine over a ChainModel. Its KvManager checks at the end that no page is held.
struct Rig {
  explicit Rig(int num_pages, KvSource* kv_source = nullptr, EngineOptions options = {},
               RigExtras extras = {})
      : model(/*error_period=*/0, extras.is_hybrid, extras.window),
        draft_model(extras.draft_error_period.value_or(0), /*is_hybrid=*/false, extras.window),
        store(MakeStore(model, num_pages, extras.is_contiguous ? options.budget.max_batch : 0)),
        draft_store(MakeStore(draft_model, num_pages, 0)),
        engine(model, store, options,
               extras.draft_error_period ? std::optional(DraftModel{draft_model, draft_store})
                                         : std::nullopt),
        source(kv_source) {}

  // The store has the contiguous layout for `max_batch` sequences, or the paged one if that is 0.
  std::unique_ptr<KvStore> MakeStore(const Model& owner, int num_pages, int max_batch) const {
    KvGeometry geometry = owner.info().Geometry(kPageSize, DType::kF32);
    if (max_batch > 0) {
      geometry.layout = ContiguousLayout(PoolShares::Of(geometry, num_pages).MaxPages(num_pages),
                                         kPageSize, owner.info().max_context, max_batch, false)
                            .value();
    }
    return CreateKvStore(*backend, {}, geometry, num_pages);
  }

  absl::StatusOr<Answer*> TryStart(std::vector<Token> prompt, int max_tokens, int n = 1,
                                   float temperature = 0) {
    return TryStart(Generating(std::move(prompt), max_tokens, n, temperature));
  }

  absl::StatusOr<Answer*> TryStart(Request request) {
    request.input.source = source;
    KVRELAY_RETURN_IF_ERROR(ValidateRequest(request, engine.limits(), model.info()));
    GenerateTask& task = TaskOf(request);
    task.stop.max_tokens =
        std::min(task.stop.max_tokens, RoomForOutput(request, engine.limits(), model.info()));

    Answer& answer = answers.emplace_back();
    answer.prompt = request.input.tokens;
    answer.window = model.info().sliding_window;
    answer.choices.resize(task.num_choices);
    const auto sink = [&answer](const RequestUpdate& update) {
      EXPECT_FALSE(answer.has_ended);
      for (const OutputToken& each : update.tokens)
        answer.choices[each.choice].push_back(each.token);
      answer.last = update;
      answer.has_ended = update.outcome.has_value();
    };
    KVRELAY_RETURN_IF_ERROR(
        engine.Submit(std::move(request), sink, answer.cancel.get_token()).status());
    return &answer;
  }

  template <typename... Arguments>
  Answer& Start(Arguments... arguments) {
    return *TryStart(arguments...).value();
  }

  void Drain() {
    while (engine.Step()) {
    }
  }
  int num_held_pages() const { return engine.stats().pages.num_in_use; }

  std::deque<Answer> answers;
  ChainModel model;
  ChainModel draft_model;
  std::unique_ptr<Backend> backend = CreateReferenceBackend();
  MeteredStore store;
  MeteredStore draft_store;
  Engine engine;
  KvSource* const source;
};

inline void ExpectRight(const Answer& answer) {
  ASSERT_TRUE(answer.has_ended);
  for (const std::vector<Token>& choice : answer.choices) {
    EXPECT_EQ(choice, ChainModel::Continue(answer.prompt, choice.size(), answer.window));
  }
}

// Runs requests of up to 60 tokens and 4 choices each, with common prefixes, and cancels a quarter.
inline void ExpectRightAsRequestsComeAndGo(Rig& rig) {
  std::mt19937 random(1);
  for (int i = 0; i < 300; ++i) {
    const std::vector<Token> prompt = SomeTokens(1 + random() % 30, random() % 3);
    const int max_tokens = 1 + random() % 30;
    rig.Start(prompt, max_tokens, 1 + random() % 4);
    for (int steps = random() % 40; steps > 0; --steps) rig.engine.Step();
    if (random() % 4 == 0) rig.answers[i - random() % std::min(i + 1, 3)].cancel.request_stop();
  }
  rig.Drain();

  for (const Answer& answer : rig.answers) {
    ExpectRight(answer);
    EXPECT_TRUE(answer.last.outcome->ok() || answer.cancel.stop_requested());
  }
  EXPECT_EQ(rig.num_held_pages(), 0);
}

}  // namespace kvrelay::test
