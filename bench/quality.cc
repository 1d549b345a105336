#include "bench/quality.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace kvrelay {
namespace {

// llama-perplexity leaves tokens that are less likely than this out of the divergence.
constexpr float kLogProbabilityFloor = -16;

void LogSoftmax(std::span<float> row) {
  const float top = std::ranges::max(row);
  double sum = 0;
  for (const float logit : row) sum += std::exp(logit - top);
  const auto log_sum = static_cast<float>(std::log(sum));
  for (float& logit : row) logit = logit - top - log_sum;
}

template <typename Array>
void Write(std::ostream& out, const Array& values) {
  out.write(reinterpret_cast<const char*>(values.data()),
            static_cast<std::streamsize>(std::span(values).size_bytes()));
}

}  // namespace

std::vector<float> PredictWindow(Model& model, KvStore& store, std::span<const Token> window) {
  std::vector<PageId> pages(store.num_pages());
  std::iota(pages.begin(), pages.end(), 0);
  Batch batch(store.geometry().page_size);
  batch.Add(window.first(kWindowSize - 1), /*num_past=*/0, pages, /*wants_logits=*/false);
  batch.AddStateRun({.num_rows = kWindowSize - 1, .to = 0});
  batch.WantLogits(kNumScored);
  const std::span<const float> logits = model.Download(model.Forward(batch, store, [](int) {}));

  std::vector<float> table(logits.begin(), logits.end());
  const size_t vocab_size = model.info().vocab_size;
  for (size_t start = 0; start < table.size(); start += vocab_size) {
    LogSoftmax(std::span(table).subspan(start, vocab_size));
  }
  return table;
}

void QualityScore::Add(std::span<const Token> window, std::span<const float> predicted,
                       std::span<const float> reference) {
  const size_t vocab_size = predicted.size() / kNumScored;
  for (int row = 0; row < kNumScored; ++row) {
    surprise_ -= predicted[row * vocab_size + window[kNumUnscored + row]];
  }
  for (size_t i = 0; i < reference.size(); ++i) {
    if (reference[i] <= kLogProbabilityFloor) continue;
    divergence_ += std::exp(reference[i]) * (reference[i] - predicted[i]);
  }
  num_tokens_ += kNumScored;
}

double QualityScore::perplexity() const { return std::exp(surprise_ / num_tokens_); }

void WriteReferenceHeader(std::ostream& out, int vocab_size, std::span<const Token> tokens) {
  static_assert(sizeof(Token) == sizeof(int32_t));
  const auto num_windows = static_cast<int32_t>(tokens.size() / kWindowSize);
  out << "_logits_";
  Write(out, std::array<int32_t, 3>{kWindowSize, vocab_size, num_windows});
  Write(out, tokens);
}

void WriteReferenceWindow(std::ostream& out, std::span<const float> reference) {
  // A row is a step, an offset, and an even number of 16-bit multiples of the step.
  constexpr float kStep = -kLogProbabilityFloor / UINT16_MAX;
  const size_t vocab_size = reference.size() / kNumScored;
  std::vector<uint16_t> codes(vocab_size + vocab_size % 2);
  for (size_t start = 0; start < reference.size(); start += vocab_size) {
    std::ranges::transform(reference.subspan(start, vocab_size), codes.begin(), [](float value) {
      return static_cast<uint16_t>(std::lrint(std::max(value - kLogProbabilityFloor, 0.F) / kStep));
    });
    Write(out, std::array{kStep, kLogProbabilityFloor});
    Write(out, codes);
  }
}

}  // namespace kvrelay
