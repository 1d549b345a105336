#include "bench/load/workload.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <numbers>

#include "bench/load/trace.h"
#include "common/base/file.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "kernels/mix.h"

namespace kvrelay::load {
namespace {

// Lengths and arrivals are the same in every run unless --seed changes them.
int ShapeSeed(const Options& options) { return std::max(options.seed, 0); }

using Requests = std::vector<PlannedRequest>;

constexpr int kDefaultRequests = 100;
constexpr int kDefaultOutputTokens = 128;
constexpr int kTurns = 4;
constexpr double kThinkSeconds = 1;
constexpr int kForks = 4;
constexpr int kMixedPeriod = 10;  // One request in this many is long.
constexpr int kMixedFactor = 16;
constexpr double kMeanBurst = 4;
constexpr int kPrefixWords = 3;
// A greedy answer to random words soon repeats itself. A server that drafts by look-up then guesses
// most tokens, and seems several times as fast as it is on real traffic. Sampled answers do not
// loop.
constexpr double kMadeUpTemperature = 1;

// Each is one token in the usual vocabularies.
constexpr char kWords[] =
    "the of and to in is that for it as with was on be by at this have from or had not but what "
    "all were when we there can an your which their said if do will each about how up out them "
    "then she many some so these would other into has more her two like him see time could no make "
    "than first been its who now people my made over did down only way find use may water long "
    "little very after words called just where most know get through back much before go good new "
    "write our used me man too any day same right look think also around another came come work "
    "three word must because does part even place well such";

// A random generator of our own, since the standard distributions differ between libraries.
class Random {
 public:
  Random(int seed, int stream) : state_(Mix(Mix(seed) + stream)) {}

  // Returns a value in (0, 1).
  double Uniform() { return (static_cast<double>(Mix(++state_) >> 12) + 0.5) * 0x1p-52; }
  double Exponential() { return -std::log(Uniform()); }

  // Returns a log-normal length, clamped at three standard deviations.
  int Length(double mean, double spread) {
    const double radius = std::sqrt(2 * Exponential());
    const double normal =
        std::clamp(radius * std::cos(2 * std::numbers::pi * Uniform()), -3.0, 3.0);
    return std::max(1,
                    static_cast<int>(std::lround(mean * std::exp(spread * (normal - spread / 2)))));
  }

 private:
  uint64_t state_;
};

Requests MakeUp(const Options& options, int count) {
  constexpr int kPromptTokens[] = {256, 2048, 128, 64, 512},
                kOutputTokens[] = {128, 64, 64, 64, 64};
  const Workload workload = options.workload.value_or(Workload::kChat);
  const int num_prompt = options.num_prompt_tokens > 0 ? options.num_prompt_tokens
                                                       : kPromptTokens[static_cast<int>(workload)];
  const int num_output = options.num_output_tokens > 0 ? options.num_output_tokens
                                                       : kOutputTokens[static_cast<int>(workload)];
  const int num_system = workload == Workload::kChat ? num_prompt / 4 : 0;
  Random random(ShapeSeed(options), 0);
  Requests requests(count);
  for (int i = 0; PlannedRequest & request : requests) {
    const int factor =
        workload == Workload::kMixed && i % kMixedPeriod == kMixedPeriod / 2 ? kMixedFactor : 1;
    request.follows = workload == Workload::kMultiTurn && i % kTurns != 0;
    request.at_s = kThinkSeconds;
    request.passages = {{0, num_system},
                        {static_cast<uint64_t>(++i),
                         random.Length(factor * num_prompt - num_system, options.spread)}};
    request.max_tokens = random.Length(num_output, options.spread);
    request.num_choices = workload == Workload::kForks ? kForks : 1;
  }
  return requests;
}

absl::StatusOr<Requests> ReadRequests(const Options& options) {
  const bool is_trace = !options.trace.empty();
  const std::string& path = is_trace ? options.trace : options.prompts;
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, ReadUserText(path));
  absl::StatusOr<Requests> parsed = is_trace ? ParseTrace(text) : ParsePrompts(text);
  KVRELAY_RETURN_IF_ERROR(Annotate(parsed.status(), path));
  Requests requests = *std::move(parsed);
  const size_t size = requests.size(),
               count = options.num_requests > 0 ? options.num_requests : size;
  if (is_trace && count > size)
    return InvalidArgument(path, " has only ", size, " requests; lower --requests");
  requests.resize(count);
  for (size_t i = 0; !is_trace && i < count; ++i) {
    if (i >= size) requests[i] = requests[i % size];
    if (requests[i].max_tokens > 0) continue;
    requests[i].max_tokens =
        options.num_output_tokens > 0 ? options.num_output_tokens : kDefaultOutputTokens;
  }
  return requests;
}

// Scales the end position of each passage rather than its length, so that shared prefixes stay
// shared and rounding errors do not add up.
void ScaleLengths(const Options& options, PlannedRequest& request) {
  const auto scaled = [&](int64_t length) {
    return std::min(static_cast<double>(length) * options.length_scale + 0.5, 1e8);
  };
  const double limit = options.max_prompt_tokens > 0 ? options.max_prompt_tokens : INFINITY;
  int64_t end = 0;
  int num_placed = 0;
  for (Passage& passage : request.passages) {
    end += passage.num_words;
    passage.num_words = static_cast<int>(std::min(scaled(end), limit)) - num_placed;
    num_placed += passage.num_words;
  }
  if (num_placed == 0 && !request.passages.empty()) request.passages.back().num_words = 1;
  request.max_tokens = std::max(1, static_cast<int>(scaled(request.max_tokens)));
}

void DrawArrivals(Arrivals arrivals, int seed, Requests& requests) {
  Random random(seed, 1);
  double now = 0;
  for (PlannedRequest& request : requests) {
    if (request.follows) continue;
    request.at_s = now;
    if (arrivals == Arrivals::kBursty && random.Uniform() > 1 / kMeanBurst) continue;
    now += arrivals == Arrivals::kConstant ? 1 : random.Exponential();
  }
}

double TemperatureOf(const Options& options) {
  return options.temperature.value_or(options.prompts.empty() ? kMadeUpTemperature : 0);
}

// Returns the rate of the requests' present times, or 0 if they all come at once.
double MeanRate(const Requests& requests) {
  double last = 0, num_before = 0;
  for (size_t i = 0; i < requests.size(); ++i) {
    if (!requests[i].follows)
      std::tie(last, num_before) = std::pair(requests[i].at_s, static_cast<double>(i));
  }
  return last > 0 ? num_before / last : 0;
}

}  // namespace

absl::StatusOr<Plan> MakePlan(const Options& options) {
  Plan plan{.concurrency = options.concurrency,
            .ignores_eos = options.prompts.empty() && !options.respects_eos,
            // By default the seed is new, or the prompts of an earlier run would be in the cache.
            .seed = options.seed < 0 ? RandomBits() >> 33 : options.seed,
            .temperature = static_cast<float>(TemperatureOf(options))};
  if (options.trace.empty() && options.prompts.empty()) {
    plan.requests =
        MakeUp(options, options.num_requests > 0 ? options.num_requests : kDefaultRequests);
  } else {
    KVRELAY_ASSIGN_OR_RETURN(plan.requests, ReadRequests(options));
  }
  for (PlannedRequest& request : plan.requests) ScaleLengths(options, request);
  if (options.seed < 0) PrefixOwnPrompts(plan);
  if (plan.concurrency > 0) return plan;

  double rate = 1;
  if (options.trace.empty() || options.arrivals) {
    DrawArrivals(options.arrivals.value_or(Arrivals::kPoisson), ShapeSeed(options), plan.requests);
  } else if (const double own = MeanRate(plan.requests); own > 0) {
    rate = own / (options.time_scale > 0 ? options.time_scale : 1);
  } else if (plan.requests.size() > 1) {
    return InvalidArgument(
        "these requests of ", options.trace,
        " all have one timestamp; raise --requests, or give --arrivals or --concurrency");
  }
  return AtRate(std::move(plan), options.rate > 0 ? options.rate : rate);
}

void PrefixOwnPrompts(Plan& plan) {
  for (PlannedRequest& request : plan.requests) {
    if (!request.passages.empty()) continue;
    request.passages = {{0, kPrefixWords}};
    request.text.insert(0, "\n");
  }
}

Plan AtRate(Plan plan, double rate) {
  const double factor = MeanRate(plan.requests) / rate;
  for (PlannedRequest& request : plan.requests) request.at_s *= request.follows ? 1 : factor;
  plan.rate = rate;
  return plan;
}

std::string Spell(std::span<const Passage> passages, uint64_t seed) {
  static const std::vector<std::string> words = absl::StrSplit(kWords, ' ');
  std::string text;
  for (const Passage& passage : passages) {
    const uint64_t key = Mix(Mix(seed) + passage.id);
    for (int i = 0; i < passage.num_words; ++i)
      absl::StrAppend(&text, " ", words[Mix(key + i) % words.size()]);
  }
  return text;
}

std::string DescribeWorkload(const Options& options) {
  const std::filesystem::path file = options.trace + options.prompts;
  std::string text =
      file.empty() ? kWorkloadNames[static_cast<int>(options.workload.value_or(Workload::kChat))]
                   : file.filename().string();
  if (options.num_prompt_tokens > 0) text += Cat(", ", options.num_prompt_tokens, " in");
  if (options.num_output_tokens > 0) text += Cat(", ", options.num_output_tokens, " out");
  if (options.length_scale != 1) text += Cat(", lengths x ", options.length_scale);
  if (options.max_prompt_tokens > 0) text += Cat(", cut at ", options.max_prompt_tokens);
  if (options.arrivals) text += Cat(", ", kArrivalNames[static_cast<int>(*options.arrivals)]);
  return Cat(text, ", temperature ", TemperatureOf(options),
             options.seed < 0 ? "" : Cat(", seed ", options.seed));
}

}  // namespace kvrelay::load
