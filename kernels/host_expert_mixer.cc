#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <tuple>
#include <utility>

#include "kernels/backend.h"
#include "kernels/expert_mixer.h"
#include "kernels/scratch_rows.h"

namespace kvrelay {
namespace {

// One row's use of one expert.
struct ExpertChoice {
  int expert = 0;
  int row = 0;
  float weight = 0;
};

// Doubles give the same float weights with every C library.
void ChooseExperts(const Routing& routing, std::span<const float> scores, int row,
                   std::vector<ExpertChoice>& choices) {
  if (!std::ranges::all_of(scores, [](float score) { return std::isfinite(score); })) {
    return choices.push_back({0, row, NAN});
  }
  std::array<int, Routing::kMaxExperts> room;
  const std::span order(room.data(), scores.size());
  const std::span chosen = order.first(routing.num_active);
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + routing.num_active, order.end(),
                    [&](int a, int b) { return std::tie(scores[b], a) < std::tie(scores[a], b); });
  const auto share_of = [&](float score) { return std::exp(double{score} - scores[chosen[0]]); };
  double total = 0;
  if (routing.renormalizes) {
    for (const int expert : chosen) total += share_of(scores[expert]);
  } else {
    for (const float score : scores) total += share_of(score);
  }
  for (const int expert : chosen) {
    choices.push_back({expert, row, static_cast<float>(share_of(scores[expert]) / total)});
  }
}

class HostExpertMixer final : public ExpertMixer {
 public:
  HostExpertMixer(Backend& backend, std::vector<ExpertLayer> layers)
      : backend_(backend), layers_(std::move(layers)) {}

  void Reserve(int num_rows) override {
    for (const ExpertLayer& layer : layers_) {
      choices_.reserve(int64_t{num_rows} * layer.routing.num_active);
      group_.Get(num_rows, layer.hidden_size());
      expanded_.Get(num_rows, 2 * layer.size());
      if (layer.is_interleaved) odd_columns_.Get(1, layer.size());
    }
  }

  // The experts run in the order of their indices, which is thus the order of every row's sum.
  void Mix(int index, Rows x, Rows scores, Rows out) override {
    const ExpertLayer& layer = layers_[index];
    choices_.clear();
    for (int row = 0; row < x.num_rows; ++row) {
      ChooseExperts(layer.routing, std::span(scores.row(row), scores.num_cols), row, choices_);
      std::fill_n(out.row(row), out.num_cols, 0.0F);
    }
    std::ranges::sort(choices_, {},
                      [](const ExpertChoice& each) { return std::pair(each.expert, each.row); });
    for (auto first = choices_.begin(); first != choices_.end();) {
      const auto end =
          std::ranges::upper_bound(first, choices_.end(), first->expert, {}, &ExpertChoice::expert);
      AddExpert(layer, {first, end}, x, out);
      first = end;
    }
  }

 private:
  // `choices` are all those of one expert.
  void AddExpert(const ExpertLayer& layer, std::span<const ExpertChoice> choices, Rows x,
                 Rows out) {
    const int expert = choices.front().expert, count = std::ssize(choices), size = layer.size();
    const Rows group = group_.Get(count, x.num_cols), expanded = expanded_.Get(count, 2 * size);
    for (int i = 0; i < count; ++i) std::copy_n(x.row(choices[i].row), x.num_cols, group.row(i));
    const auto bias = [&](const Rows& all) { return all.is_absent() ? all : all.Slice(expert, 1); };
    backend_.Run(MatMulOp{
        .x = group, .weights = layer.in[expert], .bias = bias(layer.in_bias), .out = expanded});
    if (layer.is_interleaved) Deinterleave(expanded);
    const ActivateOp activate{layer.activation, expanded.Columns(0, size),
                              expanded.Columns(size, size)};
    backend_.RunFused(activate, {.x = activate.x,
                                 .weights = layer.out[expert],
                                 .bias = bias(layer.out_bias),
                                 .out = group});
    const float scale = layer.scales.is_absent() ? 1 : layer.scales.row(0)[expert];
    for (int i = 0; i < count; ++i) {
      backend_.Run(ScaleOp{choices[i].weight * scale, group.Slice(i, 1), WriteMode::kAdd,
                           out.Slice(choices[i].row, 1)});
    }
  }

  // Moves the even columns to the first half of each row, and the odd ones to the second.
  void Deinterleave(Rows rows) {
    const int half = rows.num_cols / 2;
    float* const odd = odd_columns_.Get(1, half).row(0);
    for (int r = 0; r < rows.num_rows; ++r) {
      float* const row = rows.row(r);
      for (int i = 0; i < half; ++i)
        std::tie(row[i], odd[i]) = std::pair(row[2 * i], row[2 * i + 1]);
      std::copy_n(odd, half, row + half);
    }
  }

  Backend& backend_;
  const std::vector<ExpertLayer> layers_;
  std::vector<ExpertChoice> choices_;
  ScratchRows group_{backend_};  // One expert's input, and then its result.
  ScratchRows expanded_{backend_};
  ScratchRows odd_columns_{backend_};
};

}  // namespace

std::unique_ptr<ExpertMixer> CreateHostExpertMixer(Backend& backend,
                                                   std::vector<ExpertLayer> layers) {
  return std::make_unique<HostExpertMixer>(backend, std::move(layers));
}

}  // namespace kvrelay
