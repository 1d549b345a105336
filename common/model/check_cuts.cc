#include "common/model/check_cuts.h"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "kernels/quantized_slice.h"

namespace kvrelay {
namespace {

// Each of these three returns why `num_ranks` will not do, or nothing.

std::string ProblemWithHeads(const WeightRequest& request, int num_ranks) {
  for (const std::vector<HeadGroup>* groups : {&request.cut.rows, &request.cut.cols}) {
    for (const auto& [num_heads, head_size, may_be_copied] : *groups) {
      if (num_heads % num_ranks == 0 || (may_be_copied && num_ranks % num_heads == 0)) continue;
      const std::string& name = request.tensors.front().name;
      const char* const what = may_be_copied                    ? "KV heads"
                               : absl::StrContains(name, "mlp") ? "units of the MLP"
                                                                : "heads";
      return Cat("it does not divide the ", num_heads, " ", what, " at ", name);
    }
  }
  return "";
}

std::string ProblemWithBlocks(const PlannedDecoder& planned, const WeightRequest& request,
                              WeightFormat format, int num_ranks) {
  if (request.matrix == nullptr || request.cut.cols.empty()) return "";
  const std::string& name = request.tensors.front().name;
  const TensorInfo info = planned.names.Info(name);
  if (info.encoding.has_input_order) {
    return Cat(name, " is quantised with its inputs in another order, as with act-order");
  }
  const std::optional<BlockEncoding> blocks =
      FormatOf(request, format) == WeightFormat::kAsStored
          ? info.encoding.blocks
          : QuantizedShape(planned.ShapesOf(request), FormatOf(request, format)).encoding;
  const int num_cols = request.cut.cols.front().size() / num_ranks;
  if (!blocks || EncodingOfSlices(*blocks, num_cols)) return "";
  return Cat("each rank would get ", num_cols, " inputs of ", name,
             ", which is quantised in blocks of ",
             kBlockInputs * (blocks->has_factors ? blocks->superblock_size : 1));
}

std::string ProblemWithRanks(const PlannedDecoder& planned, WeightFormat format, int num_ranks) {
  if (num_ranks == 1) return "";
  for (const LayerConfig& layer : planned.decoder->config().layers) {
    if (layer.attention.qk_norm != HeadNorm::kAllHeads) continue;
    return "the model normalises its queries and keys across all heads";
  }
  for (const WeightRequest& request : planned.plan.requests()) {
    std::string problem = ProblemWithHeads(request, num_ranks);
    if (problem.empty()) problem = ProblemWithBlocks(planned, request, format, num_ranks);
    if (!problem.empty()) return problem;
  }
  return "";
}

}  // namespace

absl::Status CheckCuts(const PlannedDecoder& planned, WeightFormat format, int num_ranks) {
  const std::string problem = ProblemWithRanks(planned, format, num_ranks);
  if (problem.empty()) return absl::OkStatus();
  std::vector<int> fitting;
  for (int count = 1; count <= kMaxRanks; ++count) {
    if (ProblemWithRanks(planned, format, count).empty()) fitting.push_back(count);
  }
  return InvalidArgument("--tensor-parallel ", num_ranks, " does not fit: ", problem,
                         "; this model takes ", absl::StrJoin(fitting, ", "));
}

}  // namespace kvrelay
