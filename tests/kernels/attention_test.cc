// The contract of Attention.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/backend_fixture.h"
#include "tests/kernels/e4m3_definition.h"

namespace kvrelay {
namespace {

constexpr int kLayer = 1;

struct Shape {
  int num_heads;
  int num_kv_heads;
  int head_dim;
  DType dtype = DType::kF16;
  int window = 0;
  float score_cap = 0;
  std::vector<float> sinks = {};  // Of kLayer.

  int query_cols() const { return num_heads * head_dim; }
  int kv_cols() const { return num_kv_heads * head_dim; }
  int qkv_cols() const { return query_cols() + 2 * kv_cols(); }
  AttentionSpec Spec() const {
    std::vector<float> all_sinks(kLayer * sinks.size(), kNan);
    all_sinks.insert(all_sinks.end(), sinks.begin(), sinks.end());
    return {.num_heads = num_heads,
            .num_kv_heads = num_kv_heads,
            .head_dim = head_dim,
            .score_scale = 0.7F,
            .score_cap = score_cap,
            .sinks = all_sinks};
  }
};

// Some new tokens of a sequence.
struct Feed {
  int sequence;
  int count;
};

// Sequences that grow in a store whose pages are shuffled and start out full of NaN.
class Cache {
 public:
  // `sequences` holds each one's queries, keys and values, token after token. The first is longest.
  Cache(Backend& backend, const Shape& shape, const AttentionSpec& spec, int page_size,
        const std::vector<std::vector<float>>& sequences)
      : shape_(shape),
        page_size_(page_size),
        sequences_(sequences),
        pages_each_(static_cast<int>(sequences[0].size()) / shape.qkv_cols() / page_size + 1),
        pages_(sequences.size() * pages_each_),
        lengths_(sequences.size()),
        outputs_(sequences.size()),
        store_(
            backend.CreateKvStore({2, shape.num_kv_heads, shape.head_dim, page_size, shape.dtype},
                                  static_cast<int>(pages_.size()))),
        attention_(backend.CreateAttention(spec)) {
    std::iota(pages_.begin(), pages_.end(), 0);
    std::shuffle(pages_.begin(), pages_.end(), std::mt19937(page_size));
    const int num_slots = static_cast<int>(pages_.size()) * page_size;
    for (int layer = 0; layer < 2; ++layer) Poison({pages_, layer, 0, num_slots});
  }

  // One forward pass. Afterwards, slots that have left the window hold NaN again.
  void Step(const std::vector<Feed>& feeds) {
    std::vector<float> rows;
    std::vector<int32_t> positions, qo_indptr = {0}, kv_indptr = {0}, kv_indices, last_page_len;
    for (const auto [sequence, count] : feeds) {
      int& length = lengths_[sequence];
      const float* first = &sequences_[sequence][length * shape_.qkv_cols()];
      rows.insert(rows.end(), first, first + count * shape_.qkv_cols());
      for (int i = 0; i < count; ++i) positions.push_back(length++);
      const auto pages = PagesOf(sequence).first((length + page_size_ - 1) / page_size_);
      kv_indices.insert(kv_indices.end(), pages.begin(), pages.end());
      qo_indptr.push_back(static_cast<int>(positions.size()));
      kv_indptr.push_back(static_cast<int>(kv_indices.size()));
      last_page_len.push_back((length - 1) % page_size_ + 1);
    }
    Grid qkv(qo_indptr.back(), shape_.qkv_cols(), rows);
    Grid out(qo_indptr.back(), shape_.query_cols());
    const PagedBatch batch = {positions, qo_indptr, kv_indptr, kv_indices, last_page_len};
    attention_->Plan(batch, *store_);
    attention_->RotateAndStore(kLayer, qkv.rows());
    attention_->Attend(kLayer, shape_.window, qkv.rows().Columns(0, shape_.query_cols()),
                       out.rows());

    const std::vector<float> results = out.Values();
    auto next = results.begin();
    for (const auto [sequence, count] : feeds) {
      outputs_[sequence].insert(outputs_[sequence].end(), next, next + count * shape_.query_cols());
      next += count * shape_.query_cols();
      if (shape_.window == 0) continue;
      Poison({PagesOf(sequence), kLayer, 0, std::max(0, lengths_[sequence] + 1 - shape_.window)});
    }
  }

  // The outputs of every token so far.
  const std::vector<float>& outputs(int sequence) const { return outputs_[sequence]; }

 private:
  std::span<const PageId> PagesOf(int sequence) const {
    return std::span(pages_).subspan(sequence * pages_each_, pages_each_);
  }

  void Poison(const KvSlots& slots) {
    const std::vector<float> nans(2 * slots.count * shape_.kv_cols(), kNan);
    store_->Scatter(slots, DType::kF32, nans.data());
  }

  Shape shape_;
  int page_size_;
  std::vector<std::vector<float>> sequences_;
  int pages_each_;
  std::vector<PageId> pages_;
  std::vector<int> lengths_;
  std::vector<std::vector<float>> outputs_;
  std::unique_ptr<KvStore> store_;
  std::unique_ptr<Attention> attention_;
};

// The outputs for every token of a sequence, without RoPE.
std::vector<double> Attended(const Shape& shape, const std::vector<float>& qkv) {
  const std::vector<float> cached = RoundedKv(qkv, shape.dtype, shape.head_dim);
  const int cols = shape.qkv_cols();
  const int dim = shape.head_dim;
  const double scale = shape.Spec().score_scale, cap = shape.score_cap;
  std::vector<double> out;
  for (int token = 0; token < std::ssize(qkv) / cols; ++token) {
    const int first = shape.window > 0 ? std::max(0, token + 1 - shape.window) : 0;
    for (int head = 0; head < shape.num_heads; ++head) {
      const float* query = &qkv[token * cols + head * dim];
      const int kv_head = head * shape.num_kv_heads / shape.num_heads;
      out.resize(out.size() + dim);
      double* sums = &out[out.size() - dim];
      double total = shape.sinks.empty() ? 0 : std::exp(double{shape.sinks[head]});
      for (int seen = first; seen <= token; ++seen) {
        const float* key = &cached[seen * cols + shape.query_cols() + kv_head * dim];
        const float* value = key + shape.kv_cols();
        double score = 0;
        for (int d = 0; d < dim; ++d) score += double{query[d]} * key[d];
        const double weight =
            std::exp(cap > 0 ? cap * std::tanh(score * scale / cap) : score * scale);
        total += weight;
        for (int d = 0; d < dim; ++d) sums[d] += weight * value[d];
      }
      for (int d = 0; d < dim; ++d) sums[d] /= total;
    }
  }
  return out;
}

using AttentionTest = BackendTest;

TEST_P(AttentionTest, MatchesDoublesAtAwkwardShapesAndPageSizes) {
  const Shape shapes[] = {{2, 2, 2},   {10, 2, 8}, {7, 1, 24}, {6, 2, 64},  {2, 1, 80}, {1, 1, 128},
                          {1, 1, 256}, {26, 1, 6}, {3, 1, 96}, {18, 1, 64}, {2, 1, 512}};
  const int page_sizes[] = {16, 1, 32, 7, 16, 48, 20};
  const int windows[] = {0, 1, 0, 19, 66, 0};
  int turn = 0;
  for (Shape shape : shapes) {
    for (const DType dtype : kKvDTypes) {
      shape.dtype = dtype;
      shape.window = windows[turn % std::size(windows)];
      const int page_size = page_sizes[turn++ % std::size(page_sizes)];
      const std::vector<std::vector<float>> sequences = {Noise(85 * shape.qkv_cols()),
                                                         Noise(18 * shape.qkv_cols())};
      Cache cache(*backend_, shape, shape.Spec(), page_size, sequences);
      cache.Step({{0, 1}, {1, 16}});
      cache.Step({{1, 1}, {0, 83}});
      cache.Step({{0, 1}, {1, 1}});
      double tolerance = 1e-5;
      if (RoundsInputs(dtype) && dtype != DType::kF32)
        tolerance = dtype == DType::kBF16 || dtype == DType::kFp8 ? 0.02 : 0.003;
      for (int s = 0; s < 2; ++s) {
        EXPECT_TRUE(Near(cache.outputs(s), Attended(shape, sequences[s]), tolerance))
            << "head_dim " << shape.head_dim << ", " << NameOf(dtype) << ", page size " << page_size
            << ", window " << shape.window;
      }
    }
  }
}

// A GPU cuts such sequences into segments, and goes through each in several tiles.
TEST_P(AttentionTest, MatchesDoublesForLongPromptsShortTurnsAndUnevenBatches) {
  for (const Shape& shape :
       {Shape{1, 1, 128, DType::kBF16}, Shape{2, 1, 64, DType::kInt8, /*window=*/150},
        Shape{1, 1, 128, DType::kFp8}}) {
    const std::vector<std::vector<float>> sequences = {Noise(620 * shape.qkv_cols()),
                                                       Noise(5 * shape.qkv_cols())};
    Cache cache(*backend_, shape, shape.Spec(), 7, sequences);
    cache.Step({{1, 3}, {0, 530}});
    cache.Step({{0, 70}});
    cache.Step({{1, 1}, {0, 19}});
    cache.Step({{0, 1}, {1, 1}});
    const double tolerance = !RoundsInputs(shape.dtype) ? 1e-5 : shape.window == 0 ? 0.02 : 0.003;
    for (int s = 0; s < 2; ++s) {
      EXPECT_TRUE(Near(cache.outputs(s), Attended(shape, sequences[s]), tolerance))
          << "head_dim " << shape.head_dim;
    }
  }
}

TEST_P(AttentionTest, ScoresAreCappedAfterScalingAndBeforeMasking) {
  for (const DType dtype : kKvDTypes) {
    for (const Shape& shape : {Shape{4, 2, 64, dtype, 0, 1.5F}, Shape{2, 1, 10, dtype, 19, 0.5F}}) {
      const std::vector<float> sequence = Noise(71 * shape.qkv_cols());
      Cache cache(*backend_, shape, shape.Spec(), 16, {sequence});
      cache.Step({{0, 70}});
      cache.Step({{0, 1}});
      const double tolerance = RoundsInputs(dtype) && dtype != DType::kF32 ? 0.01 : 1e-5;
      EXPECT_TRUE(Near(cache.outputs(0), Attended(shape, sequence), tolerance))
          << "head_dim " << shape.head_dim << ", " << NameOf(dtype);
    }
  }
}

TEST_P(AttentionTest, ASinkTakesItsShareOnceHoweverLargeOrSmallItIs) {
  for (const DType dtype : kKvDTypes) {
    const Shape shape = {4, 2, 64, dtype, 0, 0, /*sinks=*/{-200, 0.5F, 7, 200}};
    const std::vector<float> sequence = Noise(200 * shape.qkv_cols());
    Cache cache(*backend_, shape, shape.Spec(), 16, {sequence});
    cache.Step({{0, 199}});
    cache.Step({{0, 1}});  // A GPU cuts this row's KV in two.
    const double tolerance = RoundsInputs(dtype) && dtype != DType::kF32 ? 0.01 : 1e-5;
    EXPECT_TRUE(Near(cache.outputs(0), Attended(shape, sequence), tolerance)) << NameOf(dtype);
  }
}

TEST_P(AttentionTest, Fp8TakesKeysAndValuesFarBeyondTheRangeOfF16) {
  constexpr int kLength = 70;
  constexpr float kFactor = 0x1p40F;
  const Shape shape = {2, 1, 64, DType::kFp8};
  const std::vector<float> sequence = Noise(kLength * shape.qkv_cols());
  // Queries shrink as much as keys and values grow, so the outputs grow by exactly that factor.
  std::vector<float> scaled = sequence;
  for (int i = 0; i < std::ssize(scaled); ++i) {
    scaled[i] *= i % shape.qkv_cols() < shape.query_cols() ? 1 / kFactor : kFactor;
  }
  Cache cache(*backend_, shape, shape.Spec(), 16, {scaled});
  cache.Step({{0, kLength - 1}});
  cache.Step({{0, 1}});
  std::vector<float> outputs = cache.outputs(0);
  for (float& output : outputs) output /= kFactor;
  EXPECT_TRUE(Near(outputs, Attended(shape, sequence), is_gpu() ? 0.02 : 1e-5));
}

// An import may bring any byte. A row that sees one slot gives back that slot's value.
TEST_P(AttentionTest, ReadsEveryFp8CodeEvenNan) {
  constexpr int kDim = 256;
  const auto store = backend_->CreateKvStore({1, 1, kDim, 16, DType::kFp8}, 1);
  struct {
    uint8_t key[kDim] = {};
    uint8_t value[kDim] = {};
    float scales[2] = {1, 0.25F};
  } slot;
  std::iota(slot.value, slot.value + kDim, 0);
  const PageId pages[] = {0};
  store->Scatter({pages, 0, 0, 1}, DType::kFp8, &slot);

  const int32_t positions[] = {0}, indptr[] = {0, 1}, last_page_len[] = {1};
  const auto attention = backend_->CreateAttention(Shape{1, 1, kDim}.Spec());
  attention->Plan({positions, indptr, indptr, pages, last_page_len}, *store);
  Grid query(1, kDim, Noise(kDim)), out(1, kDim);
  attention->Attend(0, /*window=*/0, query.rows(), out.rows());
  const std::vector<float> values = out.Values();
  for (int code = 0; code < kDim; ++code) {
    const double expected = DefinedE4m3Value(code) / 4;
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(values[code]) : values[code] == expected) << code;
  }
}

TEST_P(AttentionTest, SurvivesScoresFarOutsideTheRangeOfFloatExp) {
  const Shape shape = {2, 1, 16, DType::kF32};
  const std::vector<float> sequence = Noise(70 * shape.qkv_cols(), 9);
  Cache cache(*backend_, shape, shape.Spec(), 16, {sequence});
  cache.Step({{0, 70}});
  EXPECT_TRUE(Near(cache.outputs(0), Attended(shape, sequence), 3e-4));
}

// An online softmax must rescale what it has summed, by small factors and by ones that underflow.
TEST_P(AttentionTest, EarlierSlotsKeepTheirShareWhileScoresRiseOrFall) {
  constexpr int kLength = 200;
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const Shape shape = {8, 1, 16, dtype};
    std::vector<float> sequence = Noise(kLength * shape.qkv_cols());
    for (int token = 0; token < kLength; ++token) {
      float* const row = &sequence[token * shape.qkv_cols()];
      const float slopes[] = {-4, -1, 0.25F, 0.5F, 1, 2, 4, 8};
      for (int head = 0; head < shape.num_heads; ++head) row[head * shape.head_dim] = slopes[head];
      row[shape.query_cols()] = std::floor(static_cast<float>(token) / 8);
    }
    Cache cache(*backend_, shape, shape.Spec(), 16, {sequence});
    cache.Step({{0, kLength - 1}});
    cache.Step({{0, 1}});
    const double tolerance = RoundsInputs(dtype) && dtype != DType::kF32 ? 0.02 : 1e-4;
    EXPECT_TRUE(Near(cache.outputs(0), Attended(shape, sequence), tolerance)) << NameOf(dtype);
  }
}

TEST_P(AttentionTest, BitsDoNotDependOnChunksBatchThreadsOrPages) {
  const std::unique_ptr<Backend> threaded = CreateBackend(3);
  for (const Shape& shape :
       {Shape{6, 2, 32, DType::kF16}, Shape{2, 2, 64, DType::kBF16, 70},
        Shape{9, 3, 64, DType::kBF16}, Shape{2, 1, 32, DType::kBF16, 9, 0, /*sinks=*/{1, 4}},
        Shape{7, 1, 40, DType::kBF16, 5, 2}, Shape{5, 1, 10, DType::kF32, 3},
        Shape{3, 1, 32, DType::kInt8}, Shape{4, 2, 10, DType::kInt8, 21},
        Shape{2, 1, 24, DType::kFp8}, Shape{2, 1, 16, DType::kF16, 37, 2}}) {
    constexpr int kLength = 150;
    AttentionSpec spec = shape.Spec();
    spec.ropes = {{Noise(shape.head_dim / 2)}};
    std::vector<float> sequence = Noise(kLength * shape.qkv_cols());
    // A loud key in the second chunk makes some queries rescale their softmax there.
    for (int d = 0; d < shape.kv_cols(); ++d) {
      sequence[101 * shape.qkv_cols() + shape.query_cols() + d] *= 16;
    }
    const std::vector<float> other = Noise(kLength * shape.qkv_cols());
    Cache decoded(*backend_, shape, spec, 16, {sequence});
    for (int i = 0; i < kLength; ++i) decoded.Step({{0, 1}});

    Cache whole(*backend_, shape, spec, 16, {sequence});
    whole.Step({{0, kLength}});
    EXPECT_TRUE(Same(whole.outputs(0), decoded.outputs(0), 0.02));

    for (const int page_size : {1, 5, 64}) {
      Cache mixed(*threaded, shape, spec, page_size, {other, sequence});
      for (int done = 0, count = 0; done < kLength; done += count) {
        count = std::min(kLength - done, 1 + Below(40));
        mixed.Step({{0, 1 + Below(count)}, {1, count}});
      }
      EXPECT_TRUE(Same(mixed.outputs(1), decoded.outputs(0), 0.02)) << page_size;
    }
  }
}

TEST_P(AttentionTest, ANanReachesExactlyTheRowsThatSeeIt) {
  constexpr int kLength = 40;
  constexpr int kBadToken = 21;
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kInt8, DType::kFp8}) {
    const Shape shape = {1, 1, 16, dtype, 7};
    for (const int bad_col : {shape.query_cols(), shape.query_cols() + shape.kv_cols()}) {
      std::vector<float> sequence = Noise(kLength * shape.qkv_cols());
      sequence[kBadToken * shape.qkv_cols() + bad_col] = kNan;
      Cache cache(*backend_, shape, shape.Spec(), 16, {sequence});
      cache.Step({{0, kLength}});
      for (int token = 0; token < kLength; ++token) {
        EXPECT_EQ(std::isnan(cache.outputs(0)[token * shape.query_cols()]),
                  token >= kBadToken && token < kBadToken + shape.window)
            << NameOf(dtype) << ", token " << token;
      }
    }
  }
}

TEST_P(AttentionTest, QueryScalingStepsUpWithTheTokensThatARowSeesAndLeavesKeysAlone) {
  const Shape shape = {2, 1, 46};
  const int32_t positions[] = {900, 901, 902, 903};
  // The rows are in the slots 2 to 5. The last does not see the three before it.
  const uint32_t tree_masks[] = {0, 0, 0, 0b111};
  const double factors[] = {1, 1 + 0.5 * std::log(2), 1 + 0.5 * std::log(2), 1};
  const int32_t qo_indptr[] = {0, 4}, kv_indptr[] = {0, 1}, last_page_len[] = {6};
  const PageId pages[] = {0};
  AttentionSpec spec = shape.Spec();
  spec.query_scaling = {.beta = 0.5, .period = 3};
  const std::vector<float> before = Noise(4 * shape.qkv_cols());
  std::vector<double> expected(before.begin(), before.end());
  for (int row = 0; row < 4; ++row) {
    for (int i = 0; i < 2 * shape.head_dim; ++i)
      expected[row * shape.qkv_cols() + i] *= factors[row];
  }
  const auto store = backend_->CreateKvStore({2, 1, shape.head_dim, 16, DType::kF16}, 1);
  const auto attention = backend_->CreateAttention(spec);
  PagedBatch batch = {positions, qo_indptr, kv_indptr, pages, last_page_len};
  batch.tree_masks = tree_masks;
  Grid qkv(4, shape.qkv_cols(), before);
  attention->Plan(batch, *store);
  attention->RotateAndStore(kLayer, qkv.rows());
  EXPECT_TRUE(Near(qkv.Values(), expected, 3e-7));
}

TEST_P(AttentionTest, TheLayersRopeTurnsQueriesAndKeysByPositionAndStoresThemBySlot) {
  const int32_t positions[] = {0, 100'003};
  const int32_t qo_indptr[] = {0, 2};
  const PageId pages[] = {1, 0};
  const int32_t last_page_len[] = {1};
  const PagedBatch batch = {positions, qo_indptr, /*kv_indptr=*/qo_indptr, pages, last_page_len};
  const std::pair<int, int> sizes[] = {{46, 0}, {46, 5}, {46, 16}, {46, 23}, {256, 32}, {512, 256}};
  for (const auto& [head_dim, half] : sizes) {
    const Shape shape = {2, 1, head_dim};
    AttentionSpec spec = shape.Spec();
    const std::vector<float> frequencies = Noise(half);
    spec.ropes = {{Noise(7), 3}, {frequencies, 1.5F}};
    spec.layer_ropes = {0, 1};
    const std::vector<float> before = Noise(2 * shape.qkv_cols());
    std::vector<double> expected(before.begin(), before.end());
    for (int row = 0; row < 2; ++row) {
      for (int head = 0; head < 3; ++head) {
        for (int i = 0; i < half; ++i) {
          const int at = row * shape.qkv_cols() + head * shape.head_dim + i;
          const double angle = static_cast<float>(positions[row]) * frequencies[i];
          expected[at] = 1.5 * (before[at] * std::cos(angle) - before[at + half] * std::sin(angle));
          expected[at + half] =
              1.5 * (before[at] * std::sin(angle) + before[at + half] * std::cos(angle));
        }
      }
    }
    const auto store = backend_->CreateKvStore({2, 1, shape.head_dim, 16, DType::kF16}, 2);
    const auto attention = backend_->CreateAttention(spec);
    Grid qkv(2, shape.qkv_cols(), before);
    attention->Plan(batch, *store);
    attention->RotateAndStore(kLayer, qkv.rows());
    EXPECT_TRUE(Near(qkv.Values(), expected, 3e-7)) << half;

    for (int row = 0; row < 2; ++row) {
      std::vector<float> stored(2 * shape.kv_cols());
      store->Gather({pages, kLayer, 15 + row, 1}, DType::kF32, stored.data());
      const std::span<const float> kv(qkv.row(row) + shape.query_cols(), stored.size());
      EXPECT_TRUE(SameBits(stored, Rounded(kv, DType::kF16)));
    }
  }
}

TEST_P(AttentionTest, RotatingQueriesAloneGivesTheSameQueriesAndStoresNothing) {
  const Shape shape = {3, 1, 46};
  const int32_t positions[] = {7, 900}, indptr[] = {0, 2}, kv_indptr[] = {0, 1};
  const int32_t last_page_len[] = {5};
  const PageId pages[] = {0};
  const PagedBatch batch = {positions, indptr, kv_indptr, pages, last_page_len};
  AttentionSpec spec = shape.Spec();
  spec.ropes = {{Noise(7), 3}, {Noise(11), 1.5F}};
  spec.layer_ropes = {0, 1};
  spec.query_scaling = {.beta = 0.5, .period = 2};
  const auto store = backend_->CreateKvStore({2, 1, shape.head_dim, 16, DType::kF32}, 1);
  const KvSlots slots = {pages, kLayer, 0, 16};
  const std::vector<float> kv = Noise(2 * slots.count * shape.kv_cols());
  store->Scatter(slots, DType::kF32, kv.data());
  const auto attention = backend_->CreateAttention(spec);
  attention->Plan(batch, *store);

  const std::vector<float> before = Noise(2 * shape.qkv_cols());
  Grid alone(2, shape.qkv_cols(), before), together(2, shape.qkv_cols(), before);
  attention->RotateQueries(kLayer, alone.rows().Columns(0, shape.query_cols()));
  std::vector<float> stored(kv.size());
  store->Gather(slots, DType::kF32, stored.data());
  EXPECT_TRUE(SameBits(stored, kv));

  attention->RotateAndStore(kLayer, together.rows());
  std::vector<float> expected = before;
  for (int row = 0; row < 2; ++row) {
    std::copy_n(together.row(row), shape.query_cols(), &expected[row * shape.qkv_cols()]);
  }
  EXPECT_TRUE(SameBits(alone.Values(), expected));
}

TEST_P(AttentionTest, AKeyOrAValueBeyondF16SpoilsTheRowsThatSeeItWhateverItsSignOrTheCap) {
  for (const Shape& shape : {Shape{1, 1, 8}, Shape{1, 1, 64}, Shape{1, 1, 64, DType::kF16, 0, 5}}) {
    for (const int col : {shape.query_cols(), shape.query_cols() + shape.kv_cols()}) {
      for (const float value : {7e4F, -7e4F}) {
        std::vector<std::vector<float>> sequences = {Noise(3 * shape.qkv_cols())};
        sequences[0][col] = value;
        Cache cache(*backend_, shape, shape.Spec(), /*page_size=*/16, sequences);
        cache.Step({{0, 2}});
        cache.Step({{0, 1}});
        for (int row = 0; row < 3; ++row) {
          EXPECT_TRUE(std::isnan(cache.outputs(0)[row * shape.head_dim])) << col << " " << value;
        }
      }
    }
  }
}

KVRELAY_FOR_EACH_BACKEND(AttentionTest);

}  // namespace
}  // namespace kvrelay
