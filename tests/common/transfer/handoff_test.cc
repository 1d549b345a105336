// SendKv and ReceiveKv between two running engines, many at once. It makes no gRPC call; the tests
// of whole workers cover the hand-off over gRPC, fault by fault.
#include <atomic>
#include <map>
#include <random>

#include "common/base/check.h"
#include "common/base/work_queue.h"
#include "common/runtime/layered_kv_store.h"
#include "common/transfer/receiver.h"
#include "common/transfer/sender.h"
#include "kernels/reference/reference_backend.h"
#include "tests/common/engine/chain_model.h"
#include "tests/common/transfer/run_request.h"
#include "tests/common/transfer/wire.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

constexpr int kNumClients = 8;
constexpr int kNumRequests = 30;  // of each client
constexpr int kNumOutputTokens = 4;

// A running engine, whose pool is too small for all the clients at once.
class Worker {
 public:
  Worker(int page_size, bool is_hybrid)
      : model_(/*error_period=*/0, is_hybrid),
        store_(CreateKvStore(*backend_, {}, model_.info().Geometry(page_size, DType::kF32),
                             360 / page_size)) {}

  Engine& engine() { return engine_; }

  bool ReleasesEveryPage() {
    return Eventually([&] {
      engine_.AwaitStep();
      return engine_.stats().pages.num_in_use == 0;
    });
  }

 private:
  const std::unique_ptr<Backend> backend_ = CreateReferenceBackend();
  ChainModel model_;
  const std::unique_ptr<KvStore> store_;
  Engine engine_{model_, *store_, {.budget = {.prefill_chunk = 24}}};
  const std::jthread thread_{[this](const std::stop_token& stop) { engine_.Run(stop); }};
};

// Fetches from a prefill worker, over a wire with the tap that the request's id stands for.
class WiredSource final : public KvSource {
 public:
  explicit WiredSource(Engine& prefill) : prefill_(prefill) {}

  std::string Register(Wire::Tap tap) {
    const std::lock_guard lock(mutex_);
    return taps_.emplace(Cat(taps_.size()), std::move(tap)).first->first;
  }

  int min_tokens() const override { return 0; }
  bool takes_history() const override { return true; }

  void Fetch(KvImport import, Done done) override {
    auto task = [this, import = std::move(import), done = std::move(done)]() mutable {
      done(HandOff(import));
    };
    KVRELAY_CHECK(transfers_->Submit(std::move(task)));
  }

  // Waits for the hand-offs that are still running. There can be no more.
  void Drain() { transfers_.reset(); }

 private:
  Wire::Tap TapOf(const std::string& id) {
    const std::lock_guard lock(mutex_);
    return taps_.at(id);
  }

  ImportResult HandOff(const KvImport& import) {
    Wire wire(TapOf(import.request_id));
    const std::jthread sender([&] {
      Wire::PrefillEnd end(wire);
      const SenderOptions options{.stall_timeout = kWaitTimeout, .chunk_bytes = 100};
      wire.Close(SendKv(prefill_, end, options, wire.hung_up()).status);
    });
    Wire::DecodeEnd end(wire);
    const ReceiverOptions options{.stall_timeout = kWaitTimeout, .queue_timeout = kWaitTimeout};
    return ReceiveKv(import, HandoffPart::AllOf(import), prefill_.model_info().fingerprint, end,
                     options)
        .import;
  }

  Engine& prefill_;
  std::mutex mutex_;
  std::map<std::string, Wire::Tap> taps_;
  std::optional<WorkQueue> transfers_{std::in_place, 4 * kNumClients, kNumClients* kNumRequests};
};

enum class Fault { kNone, kCancel, kCut, kChangedByte, kChangedPlace, kShortPayload };

// Returns whether the wire holds.
bool Strike(Fault fault, v1::KvChunk* chunk, std::stop_source& cancel) {
  if (fault == Fault::kCancel) cancel.request_stop();
  if (fault == Fault::kChangedByte) (*chunk->mutable_payload())[3] ^= 1;
  if (fault == Fault::kChangedPlace) chunk->set_layer(1 - chunk->layer());
  if (fault == Fault::kShortPayload) chunk->mutable_payload()->pop_back();
  return fault != Fault::kCut;
}

// The parameter says whether the model is a hybrid.
class HandOffTest : public testing::TestWithParam<bool> {
 protected:
  // One client. Prompts share prefixes, and about half of its requests continue the one before.
  void Converse(unsigned seed, const std::vector<Fault>& faults) {
    std::mt19937 random(seed);
    std::shared_ptr<const Snapshot> history;
    for (int i = 0; i < kNumRequests; ++i) {
      if (random() % 3 == 0 || (history && history->size() > 100)) history.reset();
      const int length = 2 + random() % 60;
      Request request = RequestFor(history, SomeTokens(length, random() % 20));
      if (history || random() % 4 > 0) {
        request.keep = Keep::kSnapshot;
      } else {
        std::get<GenerateTask>(request.task).num_choices = 3;
      }
      const Fault fault = faults[random() % faults.size()];
      if (auto kept = Ask(std::move(request), fault, random() % (4 + length / 3)))
        history = std::move(kept);
    }
  }

  // Waits for every client. Then no page may be held.
  EngineTotals RunClients(const std::vector<Fault>& faults) {
    std::vector<std::jthread> clients;
    for (unsigned seed = 0; seed < kNumClients; ++seed)
      clients.emplace_back([&, seed] { Converse(seed, faults); });
    clients.clear();
    source_.Drain();
    EXPECT_TRUE(prefill_.ReleasesEveryPage());
    EXPECT_TRUE(decode_.ReleasesEveryPage());
    return decode_.engine().stats().totals;
  }

  std::atomic<int> num_struck_ = 0;

 private:
  static Request RequestFor(const std::shared_ptr<const Snapshot>& history,
                            const std::vector<Token>& more) {
    Request request{.input = {.tokens = history ? history->tokens : std::vector<Token>(),
                              .history = history,
                              .num_history_tokens = history ? history->size() : 0},
                    .task = Greedy(kNumOutputTokens)};
    request.input.tokens.insert(request.input.tokens.end(), more.begin(), more.end());
    return request;
  }

  // `fault` strikes the first message that it can, after `num_spared`. Returns the KV that is kept.
  std::shared_ptr<const Snapshot> Ask(Request request, Fault fault, int num_spared) {
    const auto has_struck = std::make_shared<std::atomic<bool>>(false);
    std::stop_source cancel;
    request.id = source_.Register([=, this](v1::KvChunk* chunk) mutable {
      const bool can_strike = fault == Fault::kCancel || fault == Fault::kCut || chunk;
      if (fault == Fault::kNone || num_spared-- > 0 || !can_strike || has_struck->exchange(true))
        return true;
      ++num_struck_;
      return Strike(fault, chunk, cancel);
    });
    const std::vector<Token> expected = AnswerAlone(request.input.tokens);
    std::vector<std::vector<Token>> choices(request.generate()->num_choices);
    const auto on_token = [&](const OutputToken& output) {
      choices[output.choice].push_back(output.token);
      if (fault == Fault::kCancel) cancel.request_stop();  // the hand-off was too short for it
    };
    request.input.source = &source_;
    const auto last =
        RunRequest(decode_.engine(), std::move(request), on_token, cancel.get_token());
    if (fault == Fault::kCancel && absl::IsCancelled(last.status())) return nullptr;
    EXPECT_OK(last);
    EXPECT_THAT(choices, testing::Each(expected));
    if (!last.ok()) return nullptr;
    if (fault != Fault::kCancel && fault != Fault::kCut) {
      EXPECT_THAT(last->usage.fallback,
                  testing::MatchesRegex(*has_struck ? "the chunk of layer .*" : ""));
    }
    return last->kept ? std::make_shared<Snapshot>(last->kept->snapshot) : nullptr;
  }

  std::vector<Token> AnswerAlone(const std::vector<Token>& prompt) {
    std::vector<Token> tokens;
    EXPECT_OK(RunRequest(alone_.engine(), RequestFor(nullptr, prompt),
                         [&](const OutputToken& output) { tokens.push_back(output.token); }));
    return tokens;
  }

  Worker alone_{/*page_size=*/8, /*is_hybrid=*/false};
  Worker prefill_{/*page_size=*/6, GetParam()};
  WiredSource source_{prefill_.engine()};
  Worker decode_{/*page_size=*/4, GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Models, HandOffTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "Hybrid" : "PagesOnly"; });

TEST_P(HandOffTest, ConcurrentHandOffsAndUploadsGiveTheAnswersOfOneEngine) {
  const EngineTotals totals = RunClients({Fault::kNone});
  EXPECT_GT(totals.num_handoffs, kNumClients * kNumRequests / 2);
  EXPECT_GT(totals.num_remote_tokens, 0);
  EXPECT_GT(totals.kv_bytes_uploaded, 0);
}

TEST_P(HandOffTest, CancelsAtEveryStageHarmNobodyElseAndHoldNoPage) {
  const EngineTotals totals = RunClients({Fault::kNone, Fault::kCancel});
  EXPECT_GT(num_struck_, kNumRequests);
  EXPECT_GT(totals.outcomes.Of(absl::StatusCode::kCancelled), kNumRequests);
}

TEST_P(HandOffTest, ACutAnywhereChangesNoAnswer) {
  const EngineTotals totals = RunClients({Fault::kNone, Fault::kCut});
  EXPECT_GT(totals.fallbacks.Of(absl::StatusCode::kUnavailable), kNumRequests);
}

TEST_P(HandOffTest, EveryDamagedChunkIsNoticedAndChangesNoAnswer) {
  const EngineTotals totals =
      RunClients({Fault::kChangedByte, Fault::kChangedPlace, Fault::kShortPayload});
  EXPECT_GT(num_struck_, kNumRequests);
  EXPECT_EQ(totals.fallbacks.Of(absl::StatusCode::kDataLoss), num_struck_);
}

}  // namespace
}  // namespace kvrelay::test
