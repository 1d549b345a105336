#include "tests/support/expected_logits.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "common/base/check.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/format/safetensors.h"
#include "common/kv/run_kv_ops.h"
#include "common/runtime/layered_kv_store.h"
#include "common/runtime/model_loader.h"
#include "kernels/kv_rewrite.h"
#include "tests/support/files.h"

namespace kvrelay::test {
namespace {

template <typename T>
std::vector<T> ValuesOf(const Tensor& tensor) {
  std::vector<T> values(tensor.bytes.size() / sizeof(T));
  std::memcpy(values.data(), tensor.bytes.data(), tensor.bytes.size());
  return values;
}

void MoveKeys(KvStore& store, std::span<const PageId> pages, const AttentionSpec& attention,
              int num_slots, KeyRotation first) {
  std::vector<KeyRotation> rotations(num_slots);
  for (int slot = 0; slot < num_slots; ++slot)
    rotations[slot] = {first.from_position + slot, first.to_position + slot};
  const SlotMove move{.from = 0, .to = 0, .count = num_slots, .rotates = true};
  RewritePool(store,
              {.old_pages = pages,
               .new_pages = pages,
               .moves = {&move, 1},
               .rotations = rotations,
               .attention = attention},
              pages, pages);
}

void ReplaceTokensByEmbeddings(Model& model, Batch& batch) {
  for (int row = 0; row < std::ssize(batch.tokens()); ++row) {
    batch.SetEmbedding(row, model.Embed(batch.tokens().subspan(row, 1)));
  }
}

}  // namespace

ExpectedLogits::ExpectedLogits(std::filesystem::path folder, std::string_view stem)
    : model_(std::move(folder)) {
  const std::string file = Slurp(model_ / Cat(stem, ".safetensors"));
  const Safetensors expected = ParseSafetensors(file).value();
  tokens_ = ValuesOf<Token>(expected.tensors.at("tokens"));
  num_run_tokens_ = std::ssize(tokens_);
  positions_ = ValuesOf<int32_t>(expected.tensors.at("positions"));
  logits_ = ValuesOf<float>(expected.tensors.at("logits"));
  embedding_ = ValuesOf<float>(expected.tensors.at("embedding"));
}

ExpectedLogits ExpectedLogits::For(std::filesystem::path model) const {
  ExpectedLogits copy = *this;
  copy.model_ = std::move(model);
  return copy;
}

void ExpectedLogits::Truncate(int num_tokens) {
  const size_t vocab_size = logits_.size() / positions_.size();
  std::erase_if(positions_, [num_tokens](int position) { return position >= num_tokens; });
  logits_.resize(positions_.size() * vocab_size);
  tokens_.resize(positions_.back() + 1);
}

void ExpectedLogits::SkipLogits(int num_tokens) {
  const size_t vocab_size = logits_.size() / positions_.size();
  const size_t num_rows =
      std::erase_if(positions_, [num_tokens](int position) { return position < num_tokens; });
  logits_.erase(logits_.begin(), logits_.begin() + num_rows * vocab_size);
}

std::vector<float> ExpectedLogits::Feed(Backend& backend, const Feeding& feeding) const {
  const std::unique_ptr<Model> model = LoadModel(model_, backend, {}, feeding.split).value();
  const bool is_long = num_run_tokens_ > model->info().original_context();
  std::vector<PageId> pages(CeilDiv(std::ssize(tokens_), feeding.page_size));
  std::iota(pages.rbegin(), pages.rend(), 0);
  const KvGeometry geometry = model->info().Geometry(feeding.page_size, DType::kF32);
  const std::unique_ptr<KvStore> store = CreateKvStore(
      backend, feeding.split, geometry, static_cast<int>(pages.size()) + geometry.PagesPerState());
  if (feeding.records) {
    model->Reserve(
        {.num_rows = feeding.chunk_size, .num_sequences = 1, .num_pages = std::ssize(pages)});
    model->CaptureGraphs(*store);
  }

  std::vector<float> logits;
  Batch batch(feeding.page_size);
  int num_past = 0, first_position = 0;
  for (const int position : positions_) {
    while (num_past <= position) {
      const int count = std::min(feeding.chunk_size, position + 1 - num_past);
      batch.Clear();
      batch.Add(std::span(tokens_).subspan(num_past, count), num_past, pages,
                /*wants_logits=*/num_past + count > position);
      batch.AddStateRun({.num_rows = count, .from = num_past == 0 ? kNoState : 0, .to = 0});
      if (is_long) batch.UseLongFactors();
      for (int i = 0; i < count; ++i) batch.SetPosition(i, first_position + num_past + i);
      if (feeding.as_embeddings) ReplaceTokensByEmbeddings(*model, batch);
      const std::span<const float> row = model->Download(model->Forward(batch, *store, [](int) {}));
      logits.insert(logits.end(), row.begin(), row.end());
      num_past += count;
    }
    if (feeding.move_by == 0) continue;
    MoveKeys(*store, pages, model->info().AttentionWith(is_long), num_past,
             {first_position, first_position + feeding.move_by});
    first_position += feeding.move_by;
  }
  return logits;
}

float ExpectedLogits::ErrorOf(const std::vector<float>& logits) const {
  KVRELAY_CHECK(!logits.empty() && logits.size() == logits_.size());
  float error = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    error = std::max(error, std::isnan(logits[i]) ? INFINITY : std::abs(logits[i] - logits_[i]));
  }
  return error;
}

}  // namespace kvrelay::test
