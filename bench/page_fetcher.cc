#include "bench/page_fetcher.h"

#include "bench/workers.h"
#include "common/base/check.h"
#include "common/base/status.h"
#include "common/model/load.h"
#include "common/net/convert.h"
#include "common/net/grpc_setup.h"
#include "common/runtime/layered_kv_store.h"
#include "common/transfer/grpc_transport.h"
#include "common/worker/devices.h"
#include "common/worker/fetch_model.h"

namespace kvrelay {

absl::StatusOr<std::unique_ptr<PageFetcher>> PageFetcher::Create(
    const Address& prefill, const v1::GetModelInfoResponse& model, const WorkerOptions& options,
    std::optional<DType> wire_dtype, int num_tokens) {
  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path path, FetchModel(options.model));
  KVRELAY_ASSIGN_OR_RETURN(const ModelFiles files, OpenModelFiles(path));
  KVRELAY_ASSIGN_OR_RETURN(const DecoderConfig config, ReadDecoderConfig(files));
  if (config.is_hybrid()) {
    return Unimplemented(
        "the rate of pages cannot be measured with a model that has recurrent layers; use --part "
        "first-token");
  }
  const int num_pages = num_tokens / options.page_size;
  num_tokens = num_pages * options.page_size;
  std::unique_ptr<PageFetcher> fetcher(new PageFetcher);
  fetcher->fingerprint_ = FromProto(model.fingerprint());
  fetcher->options_ = {.stall_timeout = options.stall_timeout,
                       .queue_timeout = kWorkerTimeout,
                       .wire_dtype = wire_dtype};
  KeepFreedReadBuffers();
  fetcher->channel_ = ConnectToWorker(prefill);
  KVRELAY_ASSIGN_OR_RETURN(fetcher->backend_, CreateBackend(options));
  // `options` may leave the type to the workers.
  KVRELAY_ASSIGN_OR_RETURN(const DType kv_dtype, FromProto(model.kv_dtype()));
  KvGeometry geometry{.page_size = options.page_size, .dtype = kv_dtype};
  geometry.SetLayers(config.LayerShapes());
  fetcher->store_ = CreateKvStore(*fetcher->backend_, /*split=*/{}, geometry, num_pages);
  KvManager& kv = fetcher->kv_.emplace(KvManagerOptions{num_pages, options.page_size});
  const auto table = std::make_shared<PageTable>(kv.NewTable());
  KVRELAY_CHECK(table->Reserve(num_tokens) == Grant::kOk);
  fetcher->import_.emplace(KvImport{.request_id = "transfer-bench",
                                    .tokens = RandomTokens(num_tokens, model.vocab_size()),
                                    .pages = {table, *fetcher->store_, fetcher->tasks_}});
  KVRELAY_RETURN_IF_ERROR(fetcher->Fetch(1).status());
  return fetcher;
}

absl::StatusOr<int64_t> PageFetcher::Fetch(int64_t size_bytes) {
  int64_t num_moved = 0;
  while (num_moved < size_bytes) {
    const ImportResult result = ReceiveKv(*import_, HandoffPart::AllOf(*import_), fingerprint_,
                                          *CallOverGrpc(channel_), options_)
                                    .import;
    KVRELAY_RETURN_IF_ERROR(result.status);
    num_moved += result.size_bytes;
  }
  return num_moved;
}

}  // namespace kvrelay
