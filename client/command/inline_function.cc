#include "client/command/inline_function.h"

#include <algorithm>

#include "client/command/shell.h"
#include "client/command/text_output.h"
#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay::command {
namespace {

absl::Status CheckFunction(const InlineFunction& function, const v1::GenerateRequest& request) {
  if (!function.text && !function.command) return InvalidArgument("--on needs --inject or --tool");
  for (const std::string& stop : request.stopping().stop()) {
    if (stop.empty() || function.marker.find(stop) == std::string::npos) continue;
    return InvalidArgument("--stop \"", stop, "\" would keep --on's text from ever appearing");
  }
  return absl::OkStatus();
}

// Follows the output's text, and makes the injections.
class MarkerWatch {
 public:
  MarkerWatch(const InlineFunction& function, bool prints) : function_(function), prints_(prints) {}

  absl::StatusOr<std::optional<v1::Injection>> Advance(const std::string& text,
                                                       size_t injected_end) {
    start_ = std::max(start_, injected_end);
    const size_t marker = text.find(function_.marker, start_);
    const size_t end = marker == std::string::npos ? text.size() : marker + function_.marker.size();
    if (prints_ && end > printed_bytes_) {
      KVRELAY_RETURN_IF_ERROR(Print(text.substr(printed_bytes_, end - printed_bytes_)));
      printed_bytes_ = end;
    }
    if (marker == std::string::npos) return std::nullopt;

    std::string argument = text.substr(start_, marker - start_);
    start_ = end;
    if (!function_.opening.empty()) {
      const size_t opening = argument.rfind(function_.opening);
      if (opening == std::string::npos) return Advance(text, injected_end);
      argument.erase(0, opening + function_.opening.size());
    }
    v1::Injection injection;
    injection.set_text_offset(static_cast<int>(end));
    KVRELAY_ASSIGN_OR_RETURN(*injection.mutable_text(), Call(argument));
    return injection;
  }

  bool has_printed() const { return printed_bytes_ > 0; }

 private:
  absl::StatusOr<std::string> Call(const std::string& argument) const {
    if (function_.text) return *function_.text;
    absl::StatusOr<std::string> result = RunShell(*function_.command, argument);
    KVRELAY_RETURN_IF_ERROR(Annotate(result.status(), "--tool"));
    KVRELAY_RETURN_IF_ERROR(Annotate(CheckUtf8(*result), "the output of --tool"));
    if (result->ends_with('\n')) result->pop_back();
    return result;
  }

  const InlineFunction& function_;
  const bool prints_;
  size_t printed_bytes_ = 0;
  size_t start_ = 0;  // Where the search for the next marker starts.
};

}  // namespace

absl::StatusOr<v1::GenerateResponse> GenerateWithFunction(const Client& client,
                                                          const v1::GenerateRequest& request,
                                                          const InlineFunction& function,
                                                          bool prints,
                                                          const std::stop_token& cancel) {
  KVRELAY_RETURN_IF_ERROR(CheckFunction(function, request));
  MarkerWatch watch(function, prints);
  const auto advance = [&](const v1::Choice& output, size_t injected_end) {
    return watch.Advance(output.text(), injected_end);
  };
  absl::StatusOr<v1::GenerateResponse> response = client.Interact(request, advance, cancel);
  if (prints && (response.ok() || watch.has_printed())) {
    const absl::Status printed = Print("\n");
    if (response.ok()) KVRELAY_RETURN_IF_ERROR(printed);
  }
  return response;
}

}  // namespace kvrelay::command
