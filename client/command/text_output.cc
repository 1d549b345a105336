#include "client/command/text_output.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/time/time.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <utility>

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

std::string FormatPlacement(const v1::GetModelInfoResponse& model) {
  std::string rows = Row("size", FormatBytes(model.weight_bytes()),
                         StrFormat(", loaded in %.2f s", model.load_seconds()));
  const char* label = "placement";
  for (const v1::Placement& part : model.placement()) {
    const std::string what =
        part.num_layers() == 0
            ? "experts"
            : Cat("layers ", part.first_layer(), "-", part.first_layer() + part.num_layers() - 1);
    rows += Row(std::exchange(label, ""), what, " on ", part.device(), ", ",
                FormatBytes(part.weight_bytes()), part.offloaded() ? ", mapped from disk" : "");
  }
  return rows;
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

std::string Counted(int64_t count, const char* noun) {
  return Cat(count, " ", noun, count == 1 ? "" : "s");
}

std::string Timestamp(int64_t unix_ms) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", absl::FromUnixMillis(unix_ms),
                          absl::UTCTimeZone());
}

std::string ResidenceOf(const v1::Session& session) {
  return ShortEnumName(v1::Residence_Name(session.residence()));
}

// Line breaks can only be white space in JSON, so the call fits one line.
std::string FormatToolCall(const v1::ToolCall& call) {
  return Cat(call.id(), " ", call.name(), " ",
             absl::StrReplaceAll(call.arguments_json(), {{"\n", " "}, {"\r", " "}}));
}

std::string FormatMessage(const v1::ChatMessage& message) {
  std::string rows = Row(message.role().c_str(), message.content());
  if (message.has_name()) rows += Row("  name", message.name());
  if (message.has_tool_call_id()) rows += Row("  result of", message.tool_call_id());
  if (message.has_reasoning()) rows += Row("  reasoning", message.reasoning());
  for (const v1::ToolCall& call : message.tool_calls()) rows += Row("  call", FormatToolCall(call));
  return rows;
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

void ChoicePrinter::PrintReasoning(const v1::Choice& choice) {
  std::string output = choice.reasoning().substr(printed_reasoning_bytes_);
  printed_reasoning_bytes_ = choice.reasoning().size();
  if (!output.empty() && !std::exchange(reasoning_is_open_, true)) output.insert(0, "reasoning: ");
  const bool has_ended = choice.text().size() > printed_bytes_ ||
                         choice.finish_reason() != v1::FINISH_REASON_UNSPECIFIED;
  if (has_ended && std::exchange(reasoning_is_open_, false)) output += "\n";
  std::fwrite(output.data(), 1, output.size(), stderr);
}

absl::Status ChoicePrinter::Advance(const v1::GenerateResponse& so_far) {
  while (index_ < so_far.choices_size() && so_far.choices(index_).index() == index_) {
    const v1::Choice& choice = so_far.choices(index_);
    if (labelled_ && !line_is_open_) KVRELAY_RETURN_IF_ERROR(Print(Cat("[", index_, "] ")));
    PrintReasoning(choice);
    KVRELAY_RETURN_IF_ERROR(Print(std::string_view(choice.text()).substr(printed_bytes_)));
    printed_bytes_ = choice.text().size();
    line_is_open_ = choice.finish_reason() == v1::FINISH_REASON_UNSPECIFIED;
    if (line_is_open_) break;
    std::string end = choice.text().empty() && !choice.tool_calls().empty() ? "" : "\n";
    for (const v1::ToolCallPiece& piece : choice.tool_calls()) {
      end += Cat("call ", FormatToolCall(piece.call()), "\n");
    }
    KVRELAY_RETURN_IF_ERROR(Print(end));
    printed_bytes_ = printed_reasoning_bytes_ = 0;
    ++index_;
  }
  return absl::OkStatus();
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
      usage.kv_bytes_uploaded() == 0 ? ""
                                     : Row("KV uploaded", FormatBytes(usage.kv_bytes_uploaded())),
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
      model.tool_format().empty() ? "" : Row("tool format", model.tool_format()),
      Row("weights", model.fingerprint().weights()), FormatPlacement(model),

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

std::string FormatSessionSummary(const v1::Session& session) {
  return Cat(session.name().empty() ? session.id() : session.name(), ": ",
             Counted(session.tokens(), "token"), ", ", Counted(session.messages(), "message"), ", ",
             Counted(session.pages(), "page"), " (", session.shared_pages(), " shared), ",
             FormatBytes(session.bytes()), "\n");
}

std::string FormatSession(const v1::Session& session) {
  return Cat(
      "Session\n", Row("id", session.id()),
      session.name().empty() ? "" : Row("name", session.name()), Row("tokens", session.tokens()),
      Row("next position", session.next_position()), Row("messages", session.messages()),
      Row("pages", session.pages(), " (", session.shared_pages(), " shared)"),
      Row("size", FormatBytes(session.bytes())), Row("residence", ResidenceOf(session)),
      Row("KV", session.derived_from_tokens() ? "follows from the tokens"
                                              : "edited, imported or from embeddings"),
      Row("time to live",
          session.ttl_seconds() > 0 ? StrFormat("%.10g s", session.ttl_seconds()) : "for ever"),
      Row("created", Timestamp(session.created_unix_ms())),
      Row("changed", Timestamp(session.changed_unix_ms())));
}

std::string FormatContents(const v1::GetSessionResponse& contents, const std::string& text) {
  std::vector<std::string> runs;
  for (const v1::PositionRun& run : contents.positions()) {
    runs.push_back(Cat("[", run.first(), ", ", run.first() + run.count(), ")"));
  }
  std::string output = Cat("Contents\n", Row("positions", ListOrNone(runs)),
                           Row("token ids", ListOrNone(contents.token_ids())));
  if (!contents.messages().empty()) output += "Messages\n";
  for (const v1::ChatMessage& message : contents.messages()) {
    output += FormatMessage(message);
  }
  return text.empty() ? output : Cat(output, "Text\n", text, "\n");
}

std::string FormatSessionTable(const v1::ListSessionsResponse& listed) {
  static constexpr char kLine[] = "%-32s %8s %8s %6s %6s %10s  %-9s %s\n";
  std::string output;
  if (!listed.sessions().empty()) {
    output = StrFormat(kLine, "ID", "TOKENS", "MESSAGES", "PAGES", "SHARED", "SIZE", "RESIDENCE",
                       "NAME");
  }
  for (const v1::Session& session : listed.sessions()) {
    output += StrFormat(kLine, session.id(), Cat(session.tokens()), Cat(session.messages()),
                        Cat(session.pages()), Cat(session.shared_pages()),
                        FormatBytes(session.bytes()), ResidenceOf(session), session.name());
  }
  for (const v1::Session& session : listed.sessions()) {
    if (!session.problem().empty()) output += session.problem() + "\n";
  }
  for (const std::string& problem : listed.unreachable_workers())
    output += Cat("not listed: ", problem, "\n");
  const v1::SessionTotals& totals = listed.totals();
  return Cat(output, Counted(totals.sessions(), "session"), ": ", Counted(totals.tokens(), "token"),
             ", ", Counted(totals.pages(), "page"), " (", totals.shared_pages(), " shared), ",
             FormatBytes(totals.pool_bytes()), " in the pool, ",
             FormatBytes(totals.spilled_bytes()), " spilled\n");
}

std::string FormatSavedFile(const std::string& path) {
  std::error_code error;
  const auto size_bytes = static_cast<int64_t>(std::filesystem::file_size(path, error));
  return error ? Cat(path, "\n") : Cat(path, ": ", FormatBytes(size_bytes), "\n");
}

}  // namespace kvrelay::command
