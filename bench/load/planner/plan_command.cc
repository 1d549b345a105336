#include "bench/load/planner/plan_command.h"

#include <memory>
#include <optional>
#include <vector>

#include "bench/load/planner/fleet_sizing.h"
#include "bench/load/planner/worker_probe.h"
#include "bench/load/tables.h"
#include "bench/load/workload.h"
#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay::load {
namespace {

constexpr int kDefaultPlanRequests = 1000;

// What is predicted for one set of limits.
struct Advice {
  Limits limits;
  std::optional<Prediction> best;
  std::vector<Prediction> considered;
};

Advice Advise(const Options& options, const Plan& plan, const WorkerSpeeds& speeds,
              const Limits& limits) {
  const FleetSizer sizer(plan, speeds, limits);
  Advice advice{limits};
  for (const bool is_split : {false, true}) {
    const std::optional<Prediction> fleet = sizer.Smallest(plan.rate, is_split);
    if (!fleet) continue;
    advice.considered.push_back(*fleet);
    // Of two fleets of one size, the unsplit one is simpler to run.
    if (!advice.best || fleet->arrangement.size() < advice.best->arrangement.size())
      advice.best = fleet;
  }
  for (const auto& [num_prefill, num_decode] : options.fleets) {
    advice.considered.push_back(sizer.Predict({num_prefill, num_decode}));
  }
  return advice;
}

std::string NameOfFleet(Arrangement fleet) {
  const char* const workers = fleet.num_decode == 1 ? " worker" : " workers";
  if (fleet.num_prefill == 0) return Cat(fleet.num_decode, " unsplit", workers);
  return Cat(fleet.num_prefill, " prefill and ", fleet.num_decode, " decode", workers);
}

const char* BindingLimit(const Prediction& fleet) {
  return fleet.first_token_binds ? "first token" : "per token";
}

const char* BusiestRole(const Prediction& fleet) {
  return fleet.at_goodput.prefill_busy > fleet.at_goodput.decode_busy ? "prefill" : "decode";
}

double KvBitsPerSecond(const Prediction& fleet, double rate, const WorkerSpeeds& speeds) {
  return 8 * rate * fleet.at_goodput.remote_tokens_per_request *
         static_cast<double>(speeds.token_bytes);
}

std::string AnswerOf(const Advice& advice, double rate, const WorkerSpeeds& speeds) {
  const std::string start = Cat("Prediction for ", Figure(rate), " requests a second within ",
                                Describe(advice.limits), ": ");
  if (!advice.best) {
    return Cat(start,
               "no number of these workers will do. Loosen the limits, or use faster workers.");
  }
  const Prediction& best = *advice.best;
  const int num_prefill = best.arrangement.num_prefill;
  const std::string answer = Cat(
      start, num_prefill > 0 ? "split, into " : "do not split; run ", NameOfFleet(best.arrangement),
      ". The limit ", best.first_token_binds ? "on the first token" : "per token", " binds.");
  if (num_prefill == 0) return answer;
  const double gigabits = KvBitsPerSecond(best, rate, speeds) / 1e9;
  return Cat(answer, " The KV needs ", Figure(gigabits), " Gbit/s in all, and ",
             Figure(gigabits / num_prefill), " from each prefill worker.");
}

Table FleetTable(const Advice& advice, const WorkerSpeeds& speeds) {
  Table table{Cat("Predicted at the goodput within ", Describe(advice.limits)),
              {{"Fleet", "goodput/s", "binding limit", "busiest role", "KV Gbit/s"}}};
  for (const Prediction& fleet : advice.considered) {
    table.rows.push_back({NameOfFleet(fleet.arrangement), Figure(fleet.goodput),
                          BindingLimit(fleet), fleet.goodput > 0 ? BusiestRole(fleet) : "-",
                          Figure(KvBitsPerSecond(fleet, fleet.goodput, speeds) / 1e9)});
  }
  return table;
}

Table SpeedTable(const WorkerSpeeds& speeds) {
  const auto millis = [](double seconds) { return Figure(1e3 * seconds); };
  return {"Measured on one worker",
          {{"", "ms"},
           {"512 prompt tokens, prefill worker", millis(speeds.prefill.SecondsFor(0, 512))},
           {"512 prompt tokens, decode worker", millis(speeds.decode.SecondsFor(0, 512))},
           {"A step of 1 stream", millis(speeds.StepSeconds(0, 1, 0))},
           {"A step of 16 streams", millis(speeds.StepSeconds(0, 16, 0))},
           {"A step's extra for 1,000 tokens of context",
            millis(1000 * speeds.seconds_per_context_token)}}};
}

OrderedJson FleetJson(const Prediction& fleet, const WorkerSpeeds& speeds) {
  return {{"prefill_workers", fleet.arrangement.num_prefill},
          {"decode_workers", fleet.arrangement.num_decode},
          {"goodput", fleet.goodput},
          {"binding_limit", BindingLimit(fleet)},
          {"busiest_role", BusiestRole(fleet)},
          {"kv_bits_per_s", KvBitsPerSecond(fleet, fleet.goodput, speeds)}};
}

OrderedJson AdviceJson(const Advice& advice, const WorkerSpeeds& speeds) {
  OrderedJson json = {{"limits", advice.limits.name},
                      {"best", advice.best ? FleetJson(*advice.best, speeds) : OrderedJson()},
                      {"fleets", OrderedJson::array()}};
  for (const Prediction& fleet : advice.considered)
    json["fleets"].push_back(FleetJson(fleet, speeds));
  return json;
}

}  // namespace

absl::StatusOr<FleetReport> PlanFleet(const Options& options) {
  Options traffic = options;
  if (options.num_requests == 0 && options.trace.empty())
    traffic.num_requests = kDefaultPlanRequests;
  KVRELAY_ASSIGN_OR_RETURN(const Plan plan, MakePlan(traffic));
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Target> target, ConnectOverGrpc(options));
  KVRELAY_ASSIGN_OR_RETURN(const Probe probe, ProbeWorkers(options, plan, *target));

  const ServerDescription& server = target->description();
  OrderedJson json = {{"prediction", true},
                      {"model", server.model},
                      {"machine", server.machine},
                      {"workload", DescribeWorkload(options)},
                      {"rate", plan.rate}};
  std::vector<std::string> answers;
  std::vector<Table> tables;
  for (const Limits& limits : LimitsOf(options)) {
    const Advice advice = Advise(options, plan, probe.speeds, limits);
    answers.push_back(AnswerOf(advice, plan.rate, probe.speeds));
    if (!advice.considered.empty()) tables.push_back(FleetTable(advice, probe.speeds));
    json["advice"].push_back(AdviceJson(advice, probe.speeds));
  }
  answers.push_back(
      Cat(server.model, " on ", server.machine, "; ", DescribeWorkload(options), "."));
  tables.push_back(SpeedTable(probe.speeds));
  std::vector<std::string> notes = {
      "The fleets were simulated, not run. Check the one that you choose with kvrelay-load sweep."};
  if (!probe.assumption.empty()) notes.push_back(probe.assumption);
  return FleetReport{LayOut(answers, tables, notes),
                     json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n"};
}

}  // namespace kvrelay::load
