#include "client/command/answer.h"

#include <iostream>

#include "client/command/inline_function.h"
#include "client/command/interrupts.h"
#include "client/command/json_output.h"
#include "client/command/text_output.h"
#include "common/base/status.h"

namespace kvrelay::command {
namespace {

absl::StatusOr<v1::GenerateResponse> StreamText(const Client& client,
                                                const v1::GenerateRequest& request,
                                                const std::stop_token& cancel) {
  v1::GenerateResponse response;
  ChoicePrinter printer(/*labelled=*/request.n() > 1);
  absl::Status printed;
  const auto print = [&](const v1::GenerateStreamResponse& piece) {
    MergePiece(piece, response);
    printed = printer.Advance(response);
    return printed.ok();
  };
  const absl::Status streamed = client.GenerateStream(request, print, cancel);
  KVRELAY_RETURN_IF_ERROR(printed);
  KVRELAY_RETURN_IF_ERROR(Print(printer.EndLine()));
  KVRELAY_RETURN_IF_ERROR(streamed);
  return response;
}

// Prints the text as it comes, unless the flags ask for JSON.
absl::StatusOr<v1::GenerateResponse> Send(const Client& client, const v1::GenerateRequest& request,
                                          const Options& options) {
  const CancelOnInterrupt interrupt;
  if (!options.function.marker.empty()) {
    return GenerateWithFunction(client, request, options.function, /*prints=*/!options.json,
                                interrupt.token());
  }
  return options.json ? client.Generate(request, interrupt.token())
                      : StreamText(client, request, interrupt.token());
}

}  // namespace

absl::StatusOr<v1::GenerateResponse> Answer(const Client& client,
                                            const v1::GenerateRequest& request,
                                            const Options& options) {
  absl::StatusOr<v1::GenerateResponse> response = Send(client, request, options);
  // A Ctrl-C also ends a tool's command, whose failure is then not the cause.
  if (!response.ok())
    return Interrupts::HasCaught() ? absl::CancelledError("stopped") : response.status();
  KVRELAY_RETURN_IF_ERROR(Print(options.json ? JsonLine(*response) : FormatLogprobs(*response)));
  if (options.stats) std::cerr << FormatStats(*response);
  return response;
}

}  // namespace kvrelay::command
