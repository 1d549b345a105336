#include "bench/load/planner/fleet_model.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <list>
#include <queue>
#include <unordered_map>
#include <utility>

#include "common/engine/limits.h"
#include "common/engine/prompt_pacer.h"
#include "decode_service/routing/plan/prompt_plan.h"

namespace kvrelay::load {
namespace {

constexpr StepBudget kBudget;  // The workers' default flags are assumed.
constexpr int kMinRemoteTokens = 8;
constexpr int kCharactersPerToken = 4;

struct SimRequest {
  int worker = 0;
  int num_history_tokens = 0;  // Those of its conversation's earlier turns.
  int num_tokens = 0;          // In its prompt, and then also its output so far.
  int num_generated = 0;
  double arrival = 0;
  double first_token = 0;
};

// One worker's layers of one prompt.
struct SimStage {
  int request = 0;
  int worker = 0;
  double share = 1;  // Of the layers.
  int position = 0;
  int available = 0;  // The stage before has run the tokens up to here.
  int end = 0;
  int max_step_tokens = kBudget.prefill_chunk;
  SimStage* next = nullptr;
  int num_in_step = 0;

  int num_runnable() const { return available - position - num_in_step; }
};

struct SimWorker {
  bool is_decode = false;
  std::deque<int> waiting;  // For room in the pool.
  std::list<SimStage*> stages;
  std::vector<int> streams;
  size_t num_streams_in_step = 0;
  bool is_in_step = false;
  int num_admitted = 0;
  int64_t num_held_tokens = 0;
  double busy_seconds = 0;
  std::unordered_map<uint64_t, int> cached_words;  // By passage.
};

class Simulator {
 public:
  Simulator(const Plan& plan, double rate, const WorkerSpeeds& speeds, Arrangement arrangement,
            const Limits& limits)
      : plan_(plan),
        speeds_(speeds),
        arrangement_(arrangement),
        limits_(limits),
        requests_(plan.requests.size()),
        workers_(arrangement.size()) {
    for (int i = 0; i < arrangement.num_decode; ++i) workers_[i].is_decode = true;
    for (int i = 0, num_calls = 0; i < std::ssize(requests_); ++i) {
      if (plan.requests[i].follows) continue;
      requests_[i].worker = num_calls++ % arrangement.num_decode;
      events_.push({plan.requests[i].at_s * plan.rate / rate, kArrival, i});
    }
  }

  Simulation Run() {
    while (!events_.empty()) {
      const auto [time, kind, index] = events_.top();
      events_.pop();
      now_ = time;
      kind == kArrival ? Arrive(index) : EndStep(workers_[index]);
      for (int i = 0; i < std::ssize(workers_); ++i) StartStep(i);
    }
    for (const SimWorker& worker : workers_) {
      (worker.is_decode ? result_.decode_busy : result_.prefill_busy) +=
          worker.busy_seconds / now_ /
          (worker.is_decode ? arrangement_.num_decode : arrangement_.num_prefill);
    }
    result_.seconds = now_;
    return result_;
  }

 private:
  enum EventKind { kArrival, kEndOfStep };
  using Event = std::tuple<double, EventKind, int>;

  double share_of_one() const { return 1.0 / static_cast<double>(requests_.size()); }
  const PromptSpeed& SpeedOf(const SimWorker& worker) const {
    return worker.is_decode ? speeds_.decode : speeds_.prefill;
  }
  int64_t RoomFor(int request) const {
    const PlannedRequest& planned = plan_.requests[request];
    return requests_[request].num_history_tokens + CountPromptTokens(planned) +
           int64_t{planned.max_tokens} * planned.num_choices;
  }

  void Arrive(int index) {
    SimRequest& request = requests_[index];
    request.arrival = now_;
    request.num_tokens = request.num_history_tokens + CountPromptTokens(plan_.requests[index]);
    workers_[request.worker].waiting.push_back(index);
    Admit(workers_[request.worker]);
  }

  void Admit(SimWorker& worker) {
    for (; !worker.waiting.empty(); worker.waiting.pop_front()) {
      const int request = worker.waiting.front();
      const bool fits = worker.num_held_tokens + RoomFor(request) <= speeds_.num_pool_tokens &&
                        worker.num_admitted < 2 * kBudget.max_batch;
      if (!fits && worker.num_admitted > 0) return;
      worker.num_held_tokens += RoomFor(request);
      ++worker.num_admitted;
      Route(request);
    }
  }

  // The last token is always run, for its logits.
  int CountCached(const SimWorker& worker, int request) const {
    const int num_history = requests_[request].num_history_tokens;
    if (num_history > 0) return &worker == &workers_[requests_[request].worker] ? num_history : 0;
    int count = 0;
    for (const Passage& passage : plan_.requests[request].passages) {
      const auto found = worker.cached_words.find(passage.id);
      const int num_words = found == worker.cached_words.end() ? 0 : found->second;
      count += std::min(num_words, passage.num_words);
      if (num_words < passage.num_words) break;
    }
    return std::min(count, requests_[request].num_tokens - 1);
  }

  void NoteCached(SimWorker& worker, int request) const {
    for (const Passage& passage : plan_.requests[request].passages) {
      int& num_words = worker.cached_words[passage.id];
      num_words = std::max(num_words, passage.num_words);
    }
  }

  WorkerOffer OfferOf(const SimWorker& worker, int request) const {
    const double alone = SpeedOf(worker).SecondsFor(requests_[request].num_tokens / 2.0, 1);
    double speed = alone;
    if (worker.num_admitted > 1) {
      const double quiet = StepOf(worker, std::max<size_t>(1, worker.streams.size()));
      speed = std::max(speed, PromptPacer::kRelativeGap * quiet / PacedTokens(worker, speed));
    }
    double num_queued = 0;
    for (const SimStage* stage : worker.stages)
      num_queued += stage->share * (stage->end - stage->position);
    return {.queue_seconds = num_queued * speed,
            .seconds_per_token = speed + static_cast<double>(worker.streams.size()) * alone,
            .num_cached_tokens = CountCached(worker, request)};
  }

  void Route(int index) {
    const SimRequest& request = requests_[index];
    SimWorker& home = workers_[request.worker];
    const int first = CountCached(home, index), end = request.num_tokens;
    PromptPlan plan;
    std::vector<WorkerOffer> offers;
    if (arrangement_.num_prefill > 0 && end - first > kMinRemoteTokens) {
      for (int i = arrangement_.num_decode; i < arrangement_.size(); ++i) {
        offers.push_back(OfferOf(workers_[i], index));
      }
      plan = PlanPrompt({first, end, speeds_.num_layers, /*may_upload=*/true}, OfferOf(home, index),
                        offers);
    }
    int start = plan.pull ? plan.pull->end : first;
    if (!plan.stages.empty())
      start = std::max(start, offers[plan.stages[0].worker].num_cached_tokens);
    result_.remote_tokens_per_request += share_of_one() * (start - first);

    SimStage* before = nullptr;
    double share_left = 1;
    const auto add = [&](int worker, double share) {
      SimStage& stage =
          stages_.emplace_back(SimStage{index, worker, share, start, before ? start : end, end});
      if (before) before->next = &stage;
      if (share < 1) stage.max_step_tokens = plan.step_tokens;
      if (share == 1) NoteCached(workers_[worker], index);
      workers_[worker].stages.push_back(before = &stage);
      share_left -= share;
    };
    for (const PromptPlan::Stage& stage : plan.stages) {
      add(arrangement_.num_decode + stage.worker, stage.layers.ShareOf(speeds_.num_layers));
    }
    result_.remote_tokens_per_request += share_of_one() * (end - start) * (1 - share_left);
    if (plan.stages.empty() || !plan.stages.back().layers.has_last())
      add(request.worker, share_left);
    NoteCached(home, index);
  }

  // The time of a step with the worker's first `num_streams`.
  double StepOf(const SimWorker& worker, size_t num_streams, double prompt_seconds = 0) const {
    int num_rows = 0;
    double num_context_tokens = 0;
    for (size_t i = 0; i < std::min(num_streams, worker.streams.size()); ++i) {
      const int num_choices = plan_.requests[worker.streams[i]].num_choices;
      num_rows += num_choices;
      num_context_tokens += 1.0 * num_choices * requests_[worker.streams[i]].num_tokens;
    }
    return speeds_.StepSeconds(prompt_seconds, num_rows, num_context_tokens);
  }

  // The prompt tokens with which a step takes as long as the pacer allows.
  double PacedTokens(const SimWorker& worker, double seconds_per_token) const {
    const size_t num_streams = std::min<size_t>(worker.streams.size(), kBudget.max_batch);
    const double target = PromptPacer::kRelativeGap * StepOf(worker, num_streams);
    double fitting = 0, too_much = target;
    for (int i = 0; i < 8; ++i) {
      const double middle = (fitting + too_much) / 2;
      (StepOf(worker, num_streams, middle) <= target ? fitting : too_much) = middle;
    }
    return std::max(PromptPacer::kMinTokens, fitting / seconds_per_token);
  }

  // Short prompts get up to half of the step first, and the others follow in order of arrival.
  double PlanPrompts(SimWorker& worker) const {
    const auto first = std::ranges::find_if(worker.stages, &SimStage::num_runnable);
    if (first == worker.stages.end()) return 0;
    int num_left = std::min(kBudget.prefill_chunk, (*first)->max_step_tokens);
    if (arrangement_.num_prefill > 0 && !worker.streams.empty()) {
      const double speed = (*first)->share * SpeedOf(worker).SecondsFor((*first)->position, 1);
      num_left = static_cast<int>(std::min<double>(num_left, PacedTokens(worker, speed)));
    }
    double seconds = 0;
    for (const bool only_short : {true, false}) {
      int num_allowed = only_short ? num_left / 2 : num_left;
      for (auto next = first; next != worker.stages.end() && num_allowed > 0; ++next) {
        SimStage& stage = **next;
        if (only_short && stage.end - stage.position > kBudget.prefill_chunk / 2) continue;
        const int count = std::min(num_allowed, stage.num_runnable());
        seconds +=
            stage.share * SpeedOf(worker).SecondsFor(stage.position + stage.num_in_step, count);
        stage.num_in_step += count;
        num_allowed -= count;
        num_left -= count;
      }
    }
    return seconds;
  }

  void StartStep(int index) {
    SimWorker& worker = workers_[index];
    if (worker.is_in_step) return;
    const double prompt_seconds = PlanPrompts(worker);
    worker.num_streams_in_step = std::min<size_t>(worker.streams.size(), kBudget.max_batch);
    if (prompt_seconds == 0 && worker.streams.empty()) return;
    const double seconds = StepOf(worker, worker.num_streams_in_step, prompt_seconds);
    worker.is_in_step = true;
    worker.busy_seconds += seconds;
    events_.push({now_ + seconds, kEndOfStep, index});
  }

  void EndStep(SimWorker& worker) {
    worker.is_in_step = false;
    for (size_t i = 0; i < worker.num_streams_in_step; ++i) Generate(worker.streams[i]);
    std::erase_if(worker.stages, [&](SimStage* stage) {
      stage->position += std::exchange(stage->num_in_step, 0);
      if (stage->next) stage->next->available = stage->position;
      if (stage->position < stage->end || stage->next) return stage->position == stage->end;
      workers_[requests_[stage->request].worker].streams.push_back(stage->request);
      // A prompt that is computed whole on its decode worker gets its logits in the same step.
      if (worker.is_decode && stage->share == 1) Generate(stage->request);
      return true;
    });
    std::erase_if(worker.streams, [this](int request) {
      return requests_[request].num_generated >= plan_.requests[request].max_tokens;
    });
    Admit(worker);
  }

  void Generate(int index) {
    SimRequest& request = requests_[index];
    if (request.num_generated++ == 0) request.first_token = now_;
    ++request.num_tokens;
    if (request.num_generated < plan_.requests[index].max_tokens) return;

    const bool is_late = 1e3 * (request.first_token - request.arrival + speeds_.request_seconds) >
                         limits_.first_token_ms;
    const bool is_slow =
        1e3 * (now_ - request.first_token) > limits_.per_token_ms * (request.num_generated - 1);
    result_.late_first_tokens += is_late * share_of_one();
    result_.slow_streams += is_slow * share_of_one();
    result_.attainment += (!is_late && !is_slow) * share_of_one();
    SimWorker& worker = workers_[request.worker];
    worker.num_held_tokens -= RoomFor(index);
    --worker.num_admitted;
    if (const int next = index + 1; next < std::ssize(requests_) && plan_.requests[next].follows) {
      requests_[next] = {request.worker, request.num_tokens};
      events_.push({now_ + plan_.requests[next].at_s, kArrival, next});
    }
  }

  const Plan& plan_;
  const WorkerSpeeds& speeds_;
  const Arrangement arrangement_;
  const Limits& limits_;
  std::vector<SimRequest> requests_;
  std::vector<SimWorker> workers_;  // The decode workers come first.
  std::deque<SimStage> stages_;
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
  double now_ = 0;
  Simulation result_;
};

}  // namespace

double WorkerSpeeds::StepSeconds(double prompt_seconds, int num_streams,
                                 double num_context_tokens) const {
  const double computing = prompt_seconds + num_streams * seconds_per_stream;
  return std::sqrt(weights_seconds * weights_seconds + computing * computing) +
         num_context_tokens * seconds_per_context_token;
}

int CountPromptTokens(const PlannedRequest& request) {
  size_t num_characters = request.text.size();
  for (const Message& message : request.messages) num_characters += message.content.size();
  int count = static_cast<int>(num_characters / kCharactersPerToken);
  for (const Passage& passage : request.passages) count += passage.num_words;
  return std::max(1, count);
}

Simulation Simulate(const Plan& plan, double rate, const WorkerSpeeds& speeds,
                    Arrangement arrangement, const Limits& limits) {
  return Simulator(plan, rate, speeds, arrangement, limits).Run();
}

}  // namespace kvrelay::load
