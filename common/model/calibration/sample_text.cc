#include "common/model/calibration/sample_text.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "common/base/units.h"
#include "kernels/mix.h"

namespace kvrelay {
namespace {

constexpr int kSampleLength = 128;
constexpr int kMaxSampleSequences = 64;
// A narrow model has fewer correlations to estimate, and gets a shorter text.
constexpr int kSampleTokensPerChannel = 16;
// How many sequences are written side by side. Their KV is in memory for all layers at once.
constexpr int kSequencesAtOnce = 32;
// A token is never picked if its logit is this far below the best.
constexpr float kLogitRange = 12;

// About e^x, for x from -kLogitRange to 0, as (1 + x/1024)^1024. std::exp differs between machines.
float PortableExp(float x) {
  float power = 1 + x / 1024;
  for (int i = 0; i < 10; ++i) power *= power;
  return power;
}

// Samples from the softmax of `logits`, or uniformly if none is finite.
Token PickToken(std::span<const float> logits, uint64_t random) {
  float best = -std::numeric_limits<float>::infinity();
  for (const float logit : logits) best = logit > best ? logit : best;
  std::vector<Token> candidates;
  std::vector<double> totals;
  double total = 0;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (const float below = logits[token] - best; below > -kLogitRange) {
      candidates.push_back(token);
      totals.push_back(total += PortableExp(below));
    }
  }
  if (candidates.empty()) return static_cast<Token>(random % logits.size());
  const double point = static_cast<double>(random >> 11) * 0x1p-53 * total;
  return candidates[std::ranges::lower_bound(totals, point) - totals.begin()];
}

}  // namespace

SampleText::SampleText(const DecoderConfig& config)
    : num_sequences(std::min<int>(
          kMaxSampleSequences,
          CeilDiv(int64_t{kSampleTokensPerChannel} * config.hidden_size, kSampleLength))),
      length(std::min(kSampleLength, config.max_context)),
      tokens(num_sequences * length) {}

std::unique_ptr<KvStore> CreateSampleStore(Backend& backend, const DecoderConfig& config,
                                           int num_sequences, int num_layers) {
  const AttentionConfig& attention = config.layers.front().attention;
  return backend.CreateKvStore({.num_layers = num_layers,
                                .num_heads = attention.num_kv_heads,
                                .head_dim = attention.head_dim,
                                .page_size = kSampleLength,
                                .dtype = DType::kBF16},
                               num_sequences);
}

void WriteSampleText(const Decoder& decoder, Backend& backend, SampleText& text,
                     absl::FunctionRef<void(double share)> on_progress) {
  const DecoderConfig& config = decoder.config();
  const auto random_at = [&](int sequence, int position) { return Mix(Mix(sequence) + position); };
  // A sequence begins with the model's usual first token, without which some models write nonsense,
  // and a random token, which sets it off on a subject of its own.
  const int num_given = config.bos_token == kNoToken ? 1 : 2;
  for (int s = 0; s < text.num_sequences; ++s) {
    text.sequence(s)[0] = config.bos_token;
    text.sequence(s)[std::min(num_given, text.length) - 1] =
        static_cast<Token>(random_at(s, 0) % config.vocab_size);
  }

  const auto store = CreateSampleStore(backend, config, kSequencesAtOnce, config.num_layers());
  Workspace workspace = decoder.CreateWorkspace(backend, 0, config.num_layers());
  ScratchRows hidden_memory(backend), logit_memory(backend);
  Batch batch(store->geometry().page_size);
  for (int first = 0; first < text.num_sequences; first += kSequencesAtOnce) {
    const int count = std::min(kSequencesAtOnce, text.num_sequences - first);
    const Rows hidden = hidden_memory.Get(count, config.hidden_size);
    const Rows logits = logit_memory.Get(count, config.vocab_size);
    for (int next = 1; next < text.length; ++next) {
      batch.Clear();
      for (PageId page = 0; page < count; ++page) {
        batch.Add(text.sequence(first + page).subspan(next - 1, 1), next - 1, {&page, 1},
                  /*wants_logits=*/true);
      }
      const PagedBatch paged = batch.paged();
      workspace.attention->Plan(paged, *store);
      decoder.EmbedBatch(backend, batch, hidden);
      decoder.RunLayers(workspace, batch.layers(), hidden, batch.logit_rows(), logits, [](int) {});
      for (int i = 0; i < count && next >= num_given; ++i) {
        text.sequence(first + i)[next] =
            PickToken(backend.Download(logits.Slice(i, 1)), random_at(first + i, next));
      }
      on_progress((first + count * (next + 1.0) / text.length) / text.num_sequences);
    }
  }
}

}  // namespace kvrelay
