#include "bench/load/driver.h"

#include <absl/strings/str_format.h>

#include <bit>
#include <condition_variable>
#include <ctime>
#include <map>
#include <mutex>
#include <set>

#include "bench/load/workload.h"
#include "common/base/status.h"
#include "kernels/mix.h"

namespace kvrelay::load {
namespace {

constexpr std::chrono::milliseconds kTick(200);
constexpr size_t kBarWidth = 30;

class Driver {
 public:
  Driver(const Plan& plan, Target& target, const DriverOptions& options)
      : plan_(plan), target_(target), options_(options) {
    for (int i = 0; i < plan.concurrency; ++i) ScheduleNextUser(start_);
    for (size_t i = 0; plan.concurrency == 0 && i < plan.requests.size(); ++i) {
      if (!plan.requests[i].follows) due_.emplace(start_ + FromSeconds(plan.requests[i].at_s), i);
    }
  }

  Run Drive() {
    const std::clock_t cpu_start = std::clock();
    for (TimePoint next_tick = start_; !due_.empty() || !open_.empty();) {
      while (!due_.empty() && due_.begin()->first <= Clock::now())
        Send(due_.extract(due_.begin()).value());
      if (Clock::now() >= next_tick) {
        next_tick = Clock::now() + kTick;
        Tick();
      }
      for (const size_t index :
           AwaitEnded(due_.empty() ? next_tick : std::min(next_tick, due_.begin()->first)))
        Collect(index);
    }
    if (options_.shows_progress) absl::FPrintF(stderr, "\r\033[K");
    Run run{plan_.rate, plan_.concurrency,
            static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC};
    run.word_seed = plan_.seed;
    for (auto& [index, record] : records_) run.records.push_back(std::move(record));
    return run;
  }

 private:
  void ScheduleNextUser(TimePoint when) {
    while (next_user_ < plan_.requests.size() && plan_.requests[next_user_].follows) ++next_user_;
    if (next_user_ < plan_.requests.size()) due_.emplace(when, next_user_++);
  }

  void Send(const std::pair<TimePoint, size_t>& due) {
    const auto [when, index] = due;
    const PlannedRequest& request = plan_.requests[index];
    Call& call = open_[index];
    const std::string text = Spell(request.passages, plan_.seed) + request.text;
    if (!request.messages.empty()) {
      call.messages = request.messages;
      call.messages.front().content.insert(0, text);
    } else if (options_.is_chat) {
      call.messages.push_back({"user", text});
    } else {
      call.text += text;
    }
    call.max_tokens = request.max_tokens;
    call.num_choices = request.num_choices;
    call.ignores_eos = plan_.ignores_eos;
    call.temperature = plan_.temperature;
    call.seed = Mix(Mix(plan_.seed) + index) >> 33;  // every server takes 31 bits
    call.scheduled = when;
    call.record = {request.name, DigestOf(plan_, index, options_.is_chat),
                   ToSeconds(when - start_)};
    call.done = [this, index = index] {
      const std::lock_guard lock(mutex_);
      ended_.push_back(index);
      changed_.notify_one();
    };
    if (auto node = histories_.extract(index)) Continue(node.mapped(), call);
    target_.Start(call);
  }

  // Puts the turn before, with its answer, ahead of the call's own prompt.
  static void Continue(Call& before, Call& call) {
    const std::string answer = before.record.answers.empty() ? "" : before.record.answers.front();
    if (call.messages.empty()) {
      call.text = Cat(before.text, answer, call.text);
      return;
    }
    before.messages.push_back({"assistant", answer});
    call.messages.insert(call.messages.begin(), before.messages.begin(), before.messages.end());
  }

  std::vector<size_t> AwaitEnded(TimePoint deadline) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline, [this] { return !ended_.empty(); });
    return std::exchange(ended_, {});
  }

  void Collect(size_t index) {
    Call call = std::move(open_.extract(index).mapped());
    if (is_cancelled_) return;
    const TimePoint end = call.scheduled + FromSeconds(call.record.total_ms / 1e3);
    num_failed_ += call.record.error_kind.empty() ? 0 : 1;
    records_[index] = call.record;
    if (const size_t next = index + 1;
        next < plan_.requests.size() && plan_.requests[next].follows) {
      due_.emplace(end + FromSeconds(plan_.requests[next].at_s), next);
      histories_[next] = std::move(call);
    } else if (plan_.concurrency > 0) {
      ScheduleNextUser(end);
    }
  }

  void Tick() {
    if (options_.is_interrupted && *options_.is_interrupted &&
        !std::exchange(is_cancelled_, true)) {
      due_.clear();
      target_.CancelAll();
    }
    if (!options_.shows_progress) return;
    const size_t total = plan_.requests.size(), filled = kBarWidth * records_.size() / total;
    absl::FPrintF(stderr, "\r[%s%s] %d/%d, %d open, %d failed, %.0f s\033[K",
                  std::string(filled, '#'), std::string(kBarWidth - filled, '.'), records_.size(),
                  total, open_.size(), num_failed_, ToSeconds(Clock::now() - start_));
  }

  const Plan& plan_;
  Target& target_;
  const DriverOptions& options_;
  const TimePoint start_ = Clock::now();

  std::set<std::pair<TimePoint, size_t>> due_;
  size_t next_user_ = 0;
  std::map<size_t, Call> open_;
  std::map<size_t, Call> histories_;  // by the turn that is to continue each
  std::map<size_t, Record> records_;
  int num_failed_ = 0;
  bool is_cancelled_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<size_t> ended_;
};

}  // namespace

std::string DigestOf(const Plan& plan, size_t index, bool is_chat) {
  const PlannedRequest& request = plan.requests[index];
  uint64_t digest = std::bit_cast<uint32_t>(plan.temperature);
  for (const uint64_t setting : std::initializer_list<uint64_t>{
           plan.seed, plan.ignores_eos, is_chat, static_cast<uint64_t>(request.max_tokens),
           static_cast<uint64_t>(request.num_choices)})
    digest = Mix(digest + setting);
  const auto add = [&](std::string_view text) {
    for (const unsigned char byte : text) digest = Mix(digest + byte);
  };
  for (const Passage& passage : request.passages)
    digest = Mix(Mix(digest + passage.id) + passage.num_words);
  add(request.text);
  for (const Message& message : request.messages) add(message.role + ":" + message.content);
  return absl::StrFormat("%016x", digest);
}

Run Drive(const Plan& plan, Target& target, const DriverOptions& options) {
  return Driver(plan, target, options).Drive();
}

}  // namespace kvrelay::load
