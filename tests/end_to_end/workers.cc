#include "tests/end_to_end/workers.h"

#include <gtest/gtest.h>

#include <cstring>

#include "common/runtime/model_loader.h"
#include "common/worker/devices.h"
#include "decode_service/decode_role.h"
#include "prefill_service/prefill_role.h"
#include "tests/support/threads.h"

namespace kvrelay::test {
namespace {

class TamperedTransport final : public ReceivingTransport {
 public:
  TamperedTransport(std::unique_ptr<ReceivingTransport> inner, DecodeWorker::Tamper tamper)
      : inner_(std::move(inner)), tamper_(std::move(tamper)) {}

  absl::Status Send(const v1::PrefillRequest& message, TimePoint deadline) override {
    return inner_->Send(message, deadline);
  }
  absl::Status Receive(v1::PrefillResponse& message, TimePoint deadline) override {
    KVRELAY_RETURN_IF_ERROR(inner_->Receive(message, deadline));
    if (message.has_chunk()) {
      std::string payload;
      for (const std::string_view piece : inner_->PayloadOf(message)) payload += piece;
      message.mutable_chunk()->set_payload(std::move(payload));
    }
    return tamper_ ? tamper_(message) : absl::OkStatus();
  }
  void Cancel() override { inner_->Cancel(); }

 private:
  const std::unique_ptr<ReceivingTransport> inner_;
  const DecodeWorker::Tamper tamper_;
};

}  // namespace

Settings TestModel(std::string_view name) {
  return {.model = DataPath("models") / name, .tokenizer = DataPath("tokenizers/sentencepiece")};
}

void TestWorker::Start(const Settings& settings, const RoleFactory& make_role) {
  ConfigureLog("test", LogLevel::kWarning);
  WorkerOptions options{.model = settings.model,
                        .load = {settings.weights},
                        .listen = {"127.0.0.1", settings.port},
                        .num_threads = settings.num_threads,
                        .device = {Device::kCpu},
                        .kv_dtype = settings.kv_dtype,
                        .kv_layout = settings.kv_layout,
                        .page_size = settings.page_size,
                        .engine = settings.engine,
                        .cache_memory_bytes = settings.engine.tiers.memory_bytes,
                        .stall_timeout = FromSeconds(settings.stall_seconds)};
  backend_ = CreateBackend(options).value();
  model_ =
      std::make_unique<ProbedModel>(LoadModel(settings.model, *backend_, options.load).value());
  if (settings.has_draft_model) {
    draft_ = LoadModel(settings.model, *backend_, {WeightFormat::kInt4}).value();
  }
  options.kv_memory_bytes =
      (draft_ ? 2 : 1) * settings.num_pages *
      model_->info().Geometry(settings.page_size, settings.kv_dtype).PageBytes();
  worker_ = Worker::Start(options, *backend_, *model_, make_role, {}, draft_.get()).value();
  model_->TakeLogits();  // the warm-up's
}

std::vector<std::vector<uint32_t>> TestWorker::TakeBits() {
  std::vector<std::vector<uint32_t>> bits;
  for (const LogitRow& row : model_->TakeLogits()) {
    std::memcpy(bits.emplace_back(row.size()).data(), row.data(), row.size() * sizeof(float));
  }
  return bits;
}

bool TestWorker::BecomesIdle() const {
  return Eventually([this] {
    const EngineStats now = stats();
    return now.pages.num_in_use + now.num_running + now.num_queued == 0;
  });
}

TestWorker::~TestWorker() { EXPECT_TRUE(BecomesIdle()); }

PrefillWorker::PrefillWorker(const Settings& settings) { Start(settings, CreatePrefillRole); }

DecodeWorker::DecodeWorker(const Settings& settings, std::vector<Address> prefill) {
  const auto wrap = [hook = hook_](std::unique_ptr<ReceivingTransport> transport) {
    const std::lock_guard lock(hook->mutex);
    return std::make_unique<TamperedTransport>(std::move(transport), hook->tamper);
  };
  const auto& text_folder = settings.tokenizer.empty() ? settings.model : settings.tokenizer;
  Start(settings, DecodeRoleFactory(PromptEncoder::Load(text_folder).value(),
                                    {.workers = std::move(prefill),
                                     .min_tokens = settings.remote_prefill_min,
                                     .queue_timeout = FromSeconds(settings.queue_seconds),
                                     .wire_dtype = settings.wire_dtype,
                                     .uploads_history = settings.uploads_history,
                                     .wrap = wrap,
                                     .plan = settings.plan},
                                    settings.sessions));
  client_ = Connect(address().ToString());
}

DecodeWorker::~DecodeWorker() {
  const v1::ListSessionsResponse listed = client_->ListSessions({}).value();
  for (const v1::Session& session : listed.sessions()) {
    v1::DeleteSessionRequest request;
    request.set_session_id(session.id());
    EXPECT_EQ(client_->DeleteSession(request).status(), absl::OkStatus());
  }
}

void DecodeWorker::set_tamper(Tamper tamper) {
  const std::lock_guard lock(hook_->mutex);
  hook_->tamper = std::move(tamper);
}

std::vector<Tokens> Alone(const v1::GenerateRequest& request, const Settings& settings) {
  return TokensOf(DecodeWorker(settings).Generate(request));
}

}  // namespace kvrelay::test
