#include "common/model/layer_inputs.h"

#include <cmath>

namespace kvrelay {

LayerInputs::LayerInputs(const DecoderConfig& model, WeightPlan& plan)
    : size_(model.layer_inputs.size),
      projection_({.modules = {"per_layer_model_projection"},
                   .group_sizes = {model.num_layers() * size_},
                   .num_inputs = model.hidden_size},
                  plan),
      norm_(model.norm, "per_layer_projection_norm", size_, plan) {
  const Shape shape = {model.layer_inputs.vocab_size, projection_.num_outputs()};
  plan.Add({WeightRequest::Kind::kTokenTable, {{"embed_tokens_per_layer.weight", shape}}, &table_});
}

// out = (norm(projection / sqrt(hidden_size)) + sqrt(size) * table[token]) / sqrt(2). Taking
// sqrt(size) out of the sum lets the table's row be added in place.
void LayerInputs::Make(Backend& backend, const Batch& batch, Rows embeddings, Rows out) const {
  const auto scale = [&](double factor) {
    backend.Run(ScaleOp{static_cast<float>(factor), out, WriteMode::kOverwrite, out});
  };
  backend.Run(projection_.Apply(embeddings, WriteMode::kOverwrite, out));
  scale(1 / std::sqrt(embeddings.num_cols));
  backend.Run(norm_.Apply(out, out));
  scale(1 / std::sqrt(size_));
  backend.Run(EmbedOp{table_.get(), batch.tokens(), WriteMode::kAdd, out, batch.token_lookup()});
  scale(std::sqrt(size_ / 2.0));
}

LayerInputBranch::LayerInputBranch(const DecoderConfig& model, int layer, WeightPlan& plan)
    : first_col_(model.hidden_size + layer * model.layer_inputs.size),
      activation_(model.layers[layer].feed_forward.activation),
      gate_({.modules = {"per_layer_input_gate"},
             .group_sizes = {model.layer_inputs.size},
             .num_inputs = model.hidden_size},
            plan),
      out_({.modules = {"per_layer_projection"},
            .group_sizes = {model.hidden_size},
            .num_inputs = model.layer_inputs.size},
           plan),
      out_norm_(model.norm, "post_per_layer_input_norm", model.hidden_size, plan) {}

void LayerInputBranch::Reserve(Workspace& workspace, int num_rows) const {
  workspace.expanded.Get(num_rows, gate_.num_outputs());
}

void LayerInputBranch::Add(Workspace& workspace, Rows stream) const {
  Backend& backend = workspace.backend;
  const Rows hidden = stream.Columns(0, out_.num_outputs());
  const Rows gates = workspace.expanded.Get(hidden.num_rows, gate_.num_outputs());
  const Rows result = workspace.normalized.Get(hidden.num_rows, hidden.num_cols);
  backend.Run(gate_.Apply(hidden, WriteMode::kOverwrite, gates));
  backend.RunFused(ActivateOp{activation_, gates, stream.Columns(first_col_, gates.num_cols)},
                   out_.Apply(gates, WriteMode::kOverwrite, result));
  backend.Run(out_norm_.Apply(result, result));
  backend.Run(ScaleOp{1, result, WriteMode::kAdd, hidden});
}

}  // namespace kvrelay
