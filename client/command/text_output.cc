#include "client/command/text_output.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <cerrno>
#include <cstdio>

#include "client/command/json_output.h"
#include "common/base/status.h"
#include "common/base/units.h"

namespace kvrelay::command {
namespace {

using absl::StrFormat;

template <typename... Pieces>
std::string Row(const char* label, const Pieces&... pieces) {
  return StrFormat("  %-14s%s\n", label, Cat(pieces...));
}

std::string Millis(double millis) { return StrFormat("%.1f ms", millis); }

std::string FormatCount(int64_t count) {
  if (count >= 1'000'000'000) return StrFormat("%.1f B", count / 1e9);
  return count >= 1'000'000 ? StrFormat("%.1f M", count / 1e6) : Cat(count);
}

template <typename List>
std::string ListOrNone(const List& list) {
  return list.empty() ? "none" : absl::StrJoin(list, ", ");
}

}  // namespace

absl::Status Print(std::string_view text) {
  const bool done =
      std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  return done ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write to standard output");
}

void PrintError(const absl::Status& status) {
  const std::string message = status.message().empty() ? status.ToString() : MessageOf(status);
  std::fprintf(stderr, "kvrelay: %s\n", message.c_str());
}

std::string ChoicePrinter::Advance(const v1::GenerateResponse& so_far) {
  std::string output;
  while (index_ < so_far.choices_size() && so_far.choices(index_).index() == index_) {
    const v1::Choice& choice = so_far.choices(index_);
    if (labelled_ && !line_is_open_) output += Cat("[", index_, "] ");
    output += choice.text().substr(printed_bytes_);
    line_is_open_ = choice.finish_reason() == v1::FINISH_REASON_UNSPECIFIED;
    printed_bytes_ = line_is_open_ ? choice.text().size() : 0;
    if (line_is_open_) break;
    output += "\n";
    ++index_;
  }
  return output;
}

std::string FormatLogprobs(const v1::GenerateResponse& response) {
  const auto cell = [](const v1::TokenLogprob& entry) {
    return StrFormat("%8d %9.4f", entry.token_id(), entry.logprob());
  };
  std::string output;
  for (const v1::Choice& choice : response.choices()) {
    if (choice.logprobs().empty()) continue;
    output += Cat("\nchoice ", choice.index(), ": token and log-probability",
                  choice.logprobs(0).top().empty() ? "\n" : " | the likeliest\n");
    for (const v1::Logprobs& step : choice.logprobs()) {
      output += cell(step.sampled());
      for (const v1::TokenLogprob& entry : step.top()) output += " |" + cell(entry);
      output += "\n";
    }
  }
  return output;
}

std::string FormatStats(const v1::GenerateResponse& response) {
  const v1::Usage& usage = response.usage();
  const v1::Timing& timing = response.timing();
  return Cat(
      "\n",
      Row("first token", Millis(timing.first_token_ms()), " = queue ", Millis(timing.queue_ms()),
          " + prefill ", Millis(timing.prefill_ms()), " + transfer ", Millis(timing.transfer_ms())),
      Row("output", usage.completion_tokens(), " tokens, ",
          StrFormat("%.1f", timing.decode_tokens_per_s()), " tokens/s, done after ",
          Millis(timing.total_ms())),
      Row("prompt", usage.prompt_tokens(), " tokens: ", usage.cached_tokens(), " cached, ",
          usage.remote_tokens(), " remote"),
      Row("KV shipped", FormatBytes(usage.kv_bytes_received())),
      Row("pages shared", usage.shared_pages()), Row("seed", response.seed()),
      usage.fallback().empty() ? "" : Row("fallback", usage.fallback()));
}

std::string FormatInfo(const std::string& target, const v1::GetModelInfoResponse& model,
                       const v1::GetCacheStatsResponse& cache) {
  return Cat(
      "Model\n", Row("name", model.model()),
      Row("architecture", model.architecture(), ", ", FormatCount(model.num_parameters()),
          " parameters"),
      Row("shape", model.num_layers(), " layers, ", model.num_heads(), " heads, ",
          model.num_kv_heads(), " KV heads of size ", model.head_dim()),
      Row("context", model.max_context(), " tokens"),
      Row("vocabulary", model.vocab_size(), " tokens"),
      Row("end tokens", ListOrNone(model.eos_token_ids())),
      Row("chat template", model.has_chat_template() ? "yes" : "no"),
      Row("weights", model.fingerprint().weights()),

      "Worker\n", Row("address", target), Row("version", model.version()),
      Row("numerics", model.numerics_id()), Row("threads", model.num_threads()),
      Row("prefill", ListOrNone(model.prefill_workers())),
      Row("requests", cache.running_requests(), " running, ", cache.waiting_requests(), " waiting"),

      "KV cache\n",
      Row("size", FormatBytes(cache.total_pages() * cache.page_bytes()), " of ",
          ShortEnumName(v1::DType_Name(model.kv_dtype())), ": ", cache.total_pages(), " pages of ",
          cache.page_size(), " tokens"),
      Row("pages", cache.free_pages(), " free, ", cache.cached_pages(), " cached, ",
          cache.in_use_pages(), " in use (", cache.shared_pages(), " shared)"),

      "Since the start\n",
      Row("prompts", cache.prompt_tokens(), " tokens: ", cache.cached_tokens(), " cached, ",
          cache.remote_tokens(), " remote"),
      Row("output", cache.generated_tokens(), " tokens"),
      Row("KV shipped", FormatBytes(cache.kv_bytes_received())), Row("hand-offs", cache.handoffs()),
      Row("fallbacks", cache.fallbacks()), Row("preemptions", cache.preemptions()),
      Row("evictions", cache.evictions()));
}

}  // namespace kvrelay::command
