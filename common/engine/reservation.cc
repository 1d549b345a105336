#include "common/engine/reservation.h"

#include <future>

#include "common/base/status.h"

namespace kvrelay {
namespace {

class Reservation final : public Job {
 public:
  Reservation(int num_slots, Urgency urgency, Tenant tenant)
      : urgency_(urgency),
        track_{.priority = urgency.priority,
               .level = urgency.level(),
               .tenant = tenant,
               .tokens = std::vector<Token>(num_slots, kNoToken),
               .wants_logits = false,
               .num_branches = 0,
               .import_min = 0} {}

  std::future<absl::StatusOr<PinnedPages>> result() { return promise_.get_future(); }

  Urgency urgency() const override { return urgency_; }
  JobOwner owner() const override { return {track_.tenant}; }

  void Start(JobId id, JobHost& host) override {
    host_ = &host;
    track_.job = id;
    host.scheduler().Add(track_);
  }

  void OnAdmitted(Sequence& track) override { End(host_->Lend(track.kv)); }
  void OnCaughtUp(Sequence&, std::span<SampleResult>) override {}

  void Abort(absl::Status status) override {
    if (!has_ended_) End(std::move(status));
  }

  void Report() override {}
  bool has_ended() const override { return has_ended_; }
  bool is_queued() const override { return true; }

 private:
  void End(absl::StatusOr<PinnedPages> result) {
    host_->scheduler().Remove(track_);
    has_ended_ = true;
    promise_.set_value(std::move(result));
  }

  const Urgency urgency_;
  Sequence track_;
  JobHost* host_ = nullptr;
  bool has_ended_ = false;
  std::promise<absl::StatusOr<PinnedPages>> promise_;
};

}  // namespace

absl::StatusOr<PinnedPages> ReservePages(Engine& engine, int num_pages, std::stop_token cancel,
                                         Urgency urgency, Tenant tenant) {
  auto job = std::make_unique<Reservation>(num_pages * engine.limits().page_size, urgency, tenant);
  std::future<absl::StatusOr<PinnedPages>> result = job->result();
  KVRELAY_RETURN_IF_ERROR(engine.Submit(std::move(job), std::move(cancel)));
  return result.get();
}

}  // namespace kvrelay
