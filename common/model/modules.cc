#include "common/model/modules.h"

#include <numeric>
#include <utility>

#include "common/base/status.h"

namespace kvrelay {

Linear::Linear(Config config, WeightPlan& plan)
    : num_outputs_(std::reduce(config.group_sizes.begin(), config.group_sizes.end())) {
  if (config.modules.size() == 1) config.group_sizes = {num_outputs_};
  WeightRequest matrix{.kind = WeightRequest::Kind::kProjection,
                       .matrix = &matrix_,
                       .transposed = config.transposed,
                       .alternating_rows = config.alternating_rows,
                       .cut = config.cut};
  WeightRequest bias{.vector = &bias_,
                     .alternating_rows = config.alternating_rows,
                     .cut = {.rows = config.cut.rows, .is_added_once = !config.cut.cols.empty()}};
  for (size_t i = 0; i < config.modules.size(); ++i) {
    const int size = config.group_sizes[i];
    matrix.tensors.push_back({config.modules[i] + ".weight", config.transposed
                                                                 ? Shape{config.num_inputs, size}
                                                                 : Shape{size, config.num_inputs}});
    bias.tensors.push_back({config.modules[i] + ".bias", {size}});
  }
  plan.Add(std::move(matrix));
  if (config.has_bias) plan.Add(std::move(bias));
}

MatMulOp Linear::Apply(Rows x, WriteMode mode, Rows out) const {
  return {x, matrix_.get(), VectorOrAbsent(bias_, num_outputs_), mode, out};
}

Norm::Norm(const NormConfig& config, const std::string& module, int size, WeightPlan& plan)
    : config_(config), size_(size) {
  plan.Add(
      {.tensors = {{module + ".weight", {size}}}, .vector = &weight_, .offset = config.offset});
  if (config.kind == NormKind::kLayer) {
    plan.Add({.tensors = {{module + ".bias", {size}}}, .vector = &bias_});
  }
}

Norm::Norm(const NormConfig& config, const std::string& module, HeadGroup heads, WeightPlan& plan)
    : config_(config), size_(heads.head_size), num_weight_rows_(heads.num_heads) {
  WeightRequest weight{.vector = &weight_, .offset = config.offset, .cut = {.rows = {heads}}};
  for (int group = 0; group < heads.num_heads; ++group) {
    weight.tensors.push_back({Cat(module, ".", group, ".weight"), {size_}});
  }
  plan.Add(std::move(weight));
}

NormalizeOp Norm::Apply(Rows x, Rows out) const {
  return {.kind = config_.kind,
          .epsilon = static_cast<float>(config_.epsilon),
          .weight = weight_->View(num_weight_rows_, size_),
          .bias = VectorOrAbsent(bias_, size_),
          .x = x,
          .out = out};
}

void BranchInput::Project(Backend& backend, const Linear& linear, Rows out) const {
  if (!norm) return backend.Run(linear.Apply(hidden, WriteMode::kOverwrite, out));
  backend.RunFused(*norm, linear.Apply(norm->out, WriteMode::kOverwrite, out));
}

}  // namespace kvrelay
