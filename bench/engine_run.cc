#include "bench/engine_run.h"

#include <random>

#include "common/base/clock.h"
#include "common/base/random.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

// Advances its sequences in lockstep, so that prefill and decode never share a step.
class Lockstep final : public Job {
 public:
  Lockstep(const Workload& workload, absl::StatusOr<Rates>& result)
      : workload_(workload), result_(result), tracks_(workload.batch_size), next_(tracks_.size()) {}

  void Start(JobId id, JobHost& host) override {
    host_ = &host;
    std::mt19937_64 random(RandomBits());
    for (int i = 0; i < workload_.num_prompts(); ++i) {
      Sequence& track = tracks_[i] = {.job = id, .choice = i, .num_branches = 0};
      track.tokens.resize(workload_.num_prompt_tokens);
      for (Token& token : track.tokens) token = random() % host.limits().vocab_size;
      host.scheduler().Add(track);
    }
    start_ = Clock::now();
  }

  void OnAdmitted(Sequence&) override {}

  void AddDraws(const Sequence& track, int /*index*/, int row,
                std::vector<SampleRequest>& draws) const override {
    draws.push_back({row, &greedy_, {.tokens = track.tokens}});
  }

  void OnCaughtUp(Sequence& track, std::span<SampleResult> drawn) override {
    const Token token = *drawn.front().token;
    if (!workload_.is_forked || num_sampled_ > 0) return Extend(track, token);
    Fork(track);
    for (const Sequence& each : tracks_) Extend(each, token);
  }

  void Abort(absl::Status status) override {
    if (!has_ended_) End(std::move(status));
  }
  void Report() override {}
  bool has_ended() const override { return has_ended_; }
  bool is_queued() const override { return false; }

 private:
  void Fork(const Sequence& prompt) {
    for (int i = 1; i < workload_.batch_size; ++i) {
      Sequence& fork = tracks_[i] = prompt;
      fork.choice = i;
      fork.kv = std::make_shared<PageTable>(prompt.kv->Fork());
      host_->scheduler().Add(fork);
    }
  }

  void Extend(const Sequence& track, Token token) {
    // Greedy forks would all be the same sequence.
    const int offset = workload_.is_forked ? track.choice : 0;
    next_[track.choice] = (token + offset) % host_->limits().vocab_size;
    if (++num_sampled_ % workload_.batch_size != 0) return;

    const int num_steps = num_sampled_ / workload_.batch_size - 1;
    if (num_steps == 0) prefilled_ = Clock::now();
    if (num_steps == workload_.num_new_tokens) return End(MeasuredRates());
    for (Sequence& each : tracks_) each.tokens.push_back(next_[each.choice]);
  }

  Rates MeasuredRates() const {
    const double batch_size = workload_.batch_size;
    const double num_prompts = workload_.num_prompts();
    return {num_prompts * workload_.num_prompt_tokens / ToSeconds(prefilled_ - start_),
            batch_size * workload_.num_new_tokens / ToSeconds(Clock::now() - prefilled_)};
  }

  void End(absl::StatusOr<Rates> result) {
    result_ = std::move(result);
    for (Sequence& track : tracks_) host_->scheduler().Remove(track);
    has_ended_ = true;
  }

  const Workload workload_;
  const SamplingParams greedy_{.temperature = 0};
  absl::StatusOr<Rates>& result_;
  std::vector<Sequence> tracks_;
  std::vector<Token> next_;
  JobHost* host_ = nullptr;
  int64_t num_sampled_ = 0;
  TimePoint start_;
  TimePoint prefilled_;
  bool has_ended_ = false;
};

}  // namespace

absl::StatusOr<Rates> RunWorkload(Engine& engine, const Workload& workload) {
  absl::StatusOr<Rates> result;
  KVRELAY_RETURN_IF_ERROR(engine.Submit(std::make_unique<Lockstep>(workload, result)));
  while (engine.Step()) {
  }
  return result;
}

}  // namespace kvrelay
