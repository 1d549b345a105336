#include "tests/end_to_end/probed_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvrelay::test {

void ProbedModel::OnLayer(std::function<void(int)> hook) {
  const std::lock_guard lock(mutex_);
  on_layer_ = std::move(hook);
}

void ProbedModel::EditLogits(std::function<void(int, std::span<float>)> edit) {
  const std::lock_guard lock(mutex_);
  edit_ = std::move(edit);
}

void ProbedModel::Dictate(int num_prompt_tokens, std::vector<Token> output) {
  EditLogits([=](int position, std::span<float> logits) {
    const size_t index = position + 1 - num_prompt_tokens;
    if (index < output.size()) logits[output[index]] = 1000;
  });
}

std::vector<LogitRow> ProbedModel::TakeLogits() {
  const std::lock_guard lock(mutex_);
  return std::exchange(rows_, {});
}

int ProbedModel::largest_batch() {
  const std::lock_guard lock(mutex_);
  return largest_batch_;
}

void ProbedModel::FillPoolWithNan() {
  const std::lock_guard lock(mutex_);
  const KvGeometry& geometry = store_->geometry();
  const std::vector<float> nans(geometry.page_size * geometry.TokenBytes(DType::kF32), NAN);
  for (PageId page = 0; page < store_->num_pages(); ++page) {
    for (int layer = 0; layer < geometry.num_layers; ++layer) {
      if (!geometry.ShapeOf(layer).has_pages()) continue;
      store_->Scatter({{&page, 1}, layer, 0, geometry.page_size}, DType::kF32, nans.data());
    }
  }
}

Rows ProbedModel::Forward(const Batch& batch, KvStore& store,
                          absl::FunctionRef<void(int)> on_layer_stored) {
  std::unique_lock lock(mutex_);
  const std::function<void(int)> on_layer = on_layer_;
  lock.unlock();
  const std::span<const float> logits =
      model_->Download(model_->Forward(batch, store, [&](int layer) {
        on_layer_stored(layer);
        on_layer(layer);
      }));

  lock.lock();
  store_ = &store;
  largest_batch_ = std::max<int>(largest_batch_, batch.paged().kv_last_page_len.size());
  logits_.assign(logits.begin(), logits.end());
  std::span<float> rest = logits_;
  for (const int row : batch.logit_rows()) {
    const std::span<float> values = rest.first(info().vocab_size);
    edit_(batch.paged().positions[row], values);
    rows_.emplace_back(values.begin(), values.end());
    rest = rest.subspan(values.size());
  }
  return {logits_.data(), static_cast<int>(batch.logit_rows().size()), info().vocab_size,
          info().vocab_size};
}

}  // namespace kvrelay::test
