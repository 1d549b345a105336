// Real workers inside the test's process, which talk gRPC on loopback.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "client/client.h"
#include "common/worker/worker.h"
#include "decode_service/routing/plan/prompt_plan.h"
#include "decode_service/sessions/session.h"
#include "tests/end_to_end/probed_model.h"
#include "tests/end_to_end/requests.h"
#include "tests/support/files.h"

namespace kvrelay::v1 {
class PrefillResponse;
}

namespace kvrelay::test {

struct Settings {
  std::filesystem::path model = SourcePath("models/tiny");
  std::filesystem::path tokenizer;  // a folder; the model's if empty
  WeightFormat weights = WeightFormat::kAsStored;
  int num_pages = 256;
  int page_size = 16;
  DType kv_dtype = DType::kF16;
  int num_threads = 1;
  EngineOptions engine;
  int port = 0;
  int remote_prefill_min = 0;
  std::optional<DType> wire_dtype;
  double stall_seconds = 60;
  double queue_seconds = 60;
  bool uploads_history = true;
  SessionOptions sessions;
  KvLayout kv_layout = KvLayout::kPaged;
  bool has_draft_model = false;  // the same model in int4, which is often right
  // By default, a prompt that may go to a prefill worker does, whatever the speeds happen to be.
  std::function<decltype(PlanPrompt)> plan = [](const PromptToPlan& prompt, const auto&, auto) {
    return PromptPlan{.stages = {{.offers_history = prompt.offers_history}}};
  };
};

// A tiny checkpoint of tests/data/models, with the Llama 2 style of tokenizer.
Settings TestModel(std::string_view name);

// When it goes, it expects that no page is held and no request is left.
class TestWorker {
 public:
  ~TestWorker();

  const Address& address() const { return worker_->address(); }
  ProbedModel& model() { return *model_; }
  // The bits of every row of logits since the last call.
  std::vector<std::vector<uint32_t>> TakeBits();
  EngineStats stats() const { return worker_->stats(); }
  std::string Metrics() const { return worker_->Metrics(); }
  bool ServeHttp(const std::shared_ptr<HttpExchange>& exchange) const {
    return worker_->ServeHttp(exchange);
  }
  // Waits until no page is held and no request is left.
  bool BecomesIdle() const;

 protected:
  void Start(const Settings& settings, const RoleFactory& make_role);

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<ProbedModel> model_;
  std::unique_ptr<Model> draft_;
  std::unique_ptr<Worker> worker_;
};

class PrefillWorker : public TestWorker {
 public:
  explicit PrefillWorker(const Settings& settings = {});
};

class DecodeWorker : public TestWorker {
 public:
  // Sees each message of a hand-off as it comes off the wire. It may change it, block, or fail.
  using Tamper = std::function<absl::Status(v1::PrefillResponse&)>;

  explicit DecodeWorker(const Settings& settings = {}, std::vector<Address> prefill = {});
  // Deletes the sessions that are left.
  ~DecodeWorker();

  const Client& client() const { return *client_; }
  // Applies to hand-offs that start from now on. Null ends it.
  void set_tamper(Tamper tamper);

  // Expects success.
  v1::GenerateResponse Generate(const v1::GenerateRequest& request) const {
    return Succeed(client_->Generate(request));
  }

 private:
  struct Hook {
    std::mutex mutex;
    Tamper tamper;
  };

  const std::shared_ptr<Hook> hook_ = std::make_shared<Hook>();
  std::optional<Client> client_;
};

struct Pair {
  explicit Pair(const Settings& both = {}) : Pair(both, both) {}
  Pair(const Settings& prefill_settings, const Settings& decode_settings)
      : prefill(prefill_settings), decode(decode_settings, {prefill.address()}) {}

  PrefillWorker prefill;
  DecodeWorker decode;
};

// The choices' tokens from a fresh decode worker that serves nothing else.
std::vector<Tokens> Alone(const v1::GenerateRequest& request, const Settings& settings = {});

}  // namespace kvrelay::test
