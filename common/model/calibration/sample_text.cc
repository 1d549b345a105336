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

Batch SampleStores::CreateBatch() { return Batch(kSampleLength); }

void SampleStores::Add(int sequence, std::span<const Token> tokens, int num_past, bool wants_logits,
                       Batch& batch) {
  batch.Add(tokens, num_past, {&sequence, 1}, wants_logits);
  batch.AddStateRun({.num_rows = static_cast<int>(tokens.size()),
                     .from = num_past == 0 ? kNoState : sequence,
                     .to = sequence});
}

void SampleStores::Plan(const Batch& batch, Workspace& workspace) {
  workspace.caches.Plan(batch, [&](std::span<const int> layers) -> KvStore& {
    std::unique_ptr<KvStore>& store = stores_[layers.front()];
    if (store) return *store;
    const LayerShape shape = config_.layers[layers.front()].shape();
    const int num_layers = std::ssize(layers);
    const KvGeometry paged{num_layers, shape.num_heads, shape.head_dim, kSampleLength,
                           DType::kBF16};
    store = shape.is_recurrent()
                ? backend_.CreateStateStore(shape.recurrent, num_layers, num_sequences_)
                : backend_.CreateKvStore(paged, num_sequences_);
    return *store;
  });
}

void SampleStores::KeepFrom(int layer) {
  std::erase_if(stores_, [&](const auto& entry) {
    return entry.first < layer && std::none_of(config_.layers.begin() + layer, config_.layers.end(),
                                               [&](const LayerConfig& each) {
                                                 return each.attention.kv_source == entry.first;
                                               });
  });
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

  SampleStores stores(config, backend, kSequencesAtOnce);
  Workspace workspace = decoder.CreateWorkspace(backend, 0, config.num_layers());
  ScratchRows hidden_memory(backend), logit_memory(backend);
  Batch batch = SampleStores::CreateBatch();
  for (int first = 0; first < text.num_sequences; first += kSequencesAtOnce) {
    const int count = std::min(kSequencesAtOnce, text.num_sequences - first);
    const Rows hidden = hidden_memory.Get(count, config.stream_size());
    const Rows logits = logit_memory.Get(count, config.vocab_size);
    for (int next = 1; next < text.length; ++next) {
      batch.Clear();
      for (int i = 0; i < count; ++i) {
        SampleStores::Add(i, text.sequence(first + i).subspan(next - 1, 1), next - 1,
                          /*wants_logits=*/true, batch);
      }
      stores.Plan(batch, workspace);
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
