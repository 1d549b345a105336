#include "decode_service/grpc/worker_info.h"

#include "common/base/utf8.h"
#include "common/base/version.h"
#include "common/net/convert.h"

namespace kvrelay {

void DescribeModel(const RoleContext& context, const Serving& serving,
                   std::span<const Address> prefill_workers, v1::GetModelInfoResponse& response) {
  const ModelInfo& model = context.engine.model_info();
  response.set_model(ToValidUtf8(context.options.model));
  response.set_architecture(model.architecture);
  response.set_num_parameters(model.num_parameters);
  response.set_vocab_size(model.vocab_size);
  response.set_max_context(context.engine.limits().max_tokens());
  response.set_num_layers(model.num_layers);
  response.set_num_heads(model.num_heads);
  response.set_num_kv_heads(model.num_kv_heads);
  response.set_head_dim(model.head_dim);
  response.set_hidden_size(model.hidden_size);
  for (const Token token : serving.generator().eos_tokens()) response.add_eos_token_ids(token);
  response.set_has_chat_template(serving.encoder()->has_chat_template());
  if (const ChatFormat* format = serving.encoder()->chat_format()) {
    response.set_tool_format(format->name());
  }
  *response.mutable_fingerprint() = ToProto(model.fingerprint);
  response.set_kv_dtype(ToProto(context.options.kv_dtype));
  response.set_numerics_id(context.numerics_id);
  response.set_version(Version());
  response.set_num_threads(context.options.num_threads);
  for (const Address& worker : prefill_workers) response.add_prefill_workers(worker.ToString());
  response.set_weight_bytes(model.weight_bytes);
  response.set_load_seconds(model.load_seconds);
  for (const Placement& part : model.placement) {
    v1::Placement& placement = *response.add_placement();
    placement.set_device(part.device);
    placement.set_first_layer(part.first_layer);
    placement.set_num_layers(part.num_layers);
    placement.set_weight_bytes(part.weight_bytes);
    placement.set_offloaded(!part.is_accelerator && !context.options.offload_dir.empty());
  }
}

void DescribeCache(const Engine& engine, v1::GetCacheStatsResponse& response) {
  const EngineStats stats = engine.stats();
  response.set_page_size(engine.limits().page_size);
  response.set_page_bytes(engine.geometry().PageBytes());
  response.set_total_pages(engine.limits().num_pages);
  response.set_free_pages(stats.pages.num_free);
  response.set_cached_pages(stats.pages.num_cached);
  response.set_in_use_pages(stats.pages.num_in_use);
  response.set_shared_pages(stats.pages.num_shared);
  response.set_running_requests(stats.num_running);
  response.set_waiting_requests(stats.num_queued);
  response.set_prompt_tokens(stats.totals.num_prompt_tokens);
  response.set_cached_tokens(stats.totals.num_cached_tokens);
  response.set_remote_tokens(stats.totals.num_remote_tokens);
  response.set_generated_tokens(stats.totals.num_generated_tokens);
  response.set_kv_bytes_received(stats.totals.kv_bytes_received);
  response.set_handoffs(stats.totals.num_handoffs);
  response.set_fallbacks(stats.totals.fallbacks.total());
  response.set_preemptions(stats.num_preemptions);
  response.set_evictions(stats.pages.num_evictions);
}

}  // namespace kvrelay
