#include "tests/support/expected_logits.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "common/base/check.h"
#include "common/base/units.h"
#include "common/model/load.h"
#include "common/model/safetensors.h"
#include "tests/support/files.h"

namespace kvrelay::test {
namespace {

template <typename T>
std::vector<T> ValuesOf(const Tensor& tensor) {
  std::vector<T> values(tensor.bytes.size() / sizeof(T));
  std::memcpy(values.data(), tensor.bytes.data(), tensor.bytes.size());
  return values;
}

}  // namespace

ExpectedLogits::ExpectedLogits(std::filesystem::path folder) : folder_(std::move(folder)) {
  const std::string file = Slurp(folder_ / "expected.safetensors");
  const Safetensors expected = ParseSafetensors(file).value();
  tokens_ = ValuesOf<Token>(expected.tensors.at("tokens"));
  positions_ = ValuesOf<int32_t>(expected.tensors.at("positions"));
  logits_ = ValuesOf<float>(expected.tensors.at("logits"));
}

std::vector<float> ExpectedLogits::Compute(Backend& backend, int chunk_size, int page_size) const {
  const std::unique_ptr<Model> model = LoadModel(folder_, backend).value();
  std::vector<PageId> pages(CeilDiv(std::ssize(tokens_), page_size));
  std::iota(pages.rbegin(), pages.rend(), 0);
  const std::unique_ptr<KvStore> store = backend.CreateKvStore(
      model->info().Geometry(page_size, DType::kF32), static_cast<int>(pages.size()));

  std::vector<float> logits;
  Batch batch(page_size);
  int num_past = 0;
  for (const int position : positions_) {
    while (num_past <= position) {
      const int count = std::min(chunk_size, position + 1 - num_past);
      batch.Clear();
      batch.Add(std::span(tokens_).subspan(num_past, count), num_past, pages,
                /*wants_logits=*/num_past + count > position);
      const std::span<const float> row = model->Download(model->Forward(batch, *store, [](int) {}));
      logits.insert(logits.end(), row.begin(), row.end());
      num_past += count;
    }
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
