// Trees of drafts, and the layouts of a pool, against the same rows computed one by one in pages.

#include <algorithm>
#include <numeric>

#include "tests/kernels/backend_fixture.h"

namespace kvrelay {
namespace {

constexpr int kTreeLayer = 1;
constexpr int kNumPages = 256;

struct Case {
  int head_dim;
  DType dtype;
  int page_size;
  int window;
  PoolLayout layout;

  // Two KV heads, of three query heads each.
  int query_cols() const { return 6 * head_dim; }
  int qkv_cols() const { return 10 * head_dim; }
};

// One sequence in a store of its own.
class Lane {
 public:
  Lane(Backend& backend, const Case& shape)
      : shape_(shape),
        store_(backend.CreateKvStore(
            {2, 2, shape.head_dim, shape.page_size, shape.dtype, shape.layout}, kNumPages)),
        attention_(backend.CreateAttention({6, 2, shape.head_dim, 0.3F})),
        pages_(kNumPages) {
    std::iota(pages_.begin(), pages_.end(), shape.layout.extent_pages);
    if (!shape.layout.has_extents()) std::ranges::reverse(pages_);
  }

  // Returns the outputs of `rows`, which follow `num_past` slots.
  std::vector<float> Pass(std::span<const float> rows, int num_past,
                          std::span<const uint32_t> masked = {}) {
    const int count = std::ssize(rows) / shape_.qkv_cols(), last = num_past + count - 1;
    const std::vector<int32_t> positions(count);
    const int32_t qo_indptr[] = {0, count}, kv_indptr[] = {0, last / shape_.page_size + 1};
    const int32_t last_page_len[] = {last % shape_.page_size + 1};
    const PagedBatch batch = {positions,     qo_indptr,
                              kv_indptr,     std::span(pages_).first(kv_indptr[1]),
                              last_page_len, masked};
    Grid qkv(count, shape_.qkv_cols(), rows), out(count, shape_.query_cols());
    attention_->Plan(batch, *store_);
    attention_->RotateAndStore(kTreeLayer, qkv.rows());
    attention_->Attend(kTreeLayer, shape_.window, qkv.rows().Columns(0, shape_.query_cols()),
                       out.rows());
    return out.Values();
  }

 private:
  const Case shape_;
  const std::unique_ptr<KvStore> store_;
  const std::unique_ptr<Attention> attention_;
  std::vector<PageId> pages_;
};

using TreeAttentionTest = BackendTest;

TEST_P(TreeAttentionTest, EachNodeGetsWhatItWouldAfterItsAncestorsAlone) {
  const PoolLayout together{2, kNumPages, false}, by_layer{2, kNumPages, true};
  const Case cases[] = {{64, DType::kF16, 16, 0, {}},         {64, DType::kInt8, 32, 0, together},
                        {8, DType::kF32, 5, 0, by_layer},     {24, DType::kBF16, 16, 3, together},
                        {64, DType::kBF16, 16, 20, by_layer}, {16, DType::kInt8, 1, 0, {}},
                        {64, DType::kFp8, 16, 0, {}}};
  for (const Case& shape : cases) {
    for (const auto& [num_past, num_nodes] : {std::pair{1, 5}, {47, kMaxTreeRows}, {128, 9}}) {
      SCOPED_TRACE(testing::Message() << "case " << &shape - cases << " after " << num_past);
      const std::vector<float> past = Noise(num_past * shape.qkv_cols());
      const std::vector<float> nodes = Noise(num_nodes * shape.qkv_cols());
      Case paged = shape;
      paged.layout = {};
      Lane tree(*backend_, shape), alone(*backend_, paged);
      ASSERT_TRUE(SameBits(tree.Pass(past, 0), alone.Pass(past, 0)));

      // Depth first, so that the ancestors of a node are the last that were computed at each depth.
      std::vector<int> path;
      std::vector<uint32_t> masked;
      std::vector<float> expected;
      for (int node = 0; node < num_nodes; ++node) {
        if (node > 2 && Below(2) == 0) path.resize(1 + Below(std::ssize(path)));
        masked.push_back((1U << node) - 1);
        for (const int ancestor : path) masked.back() &= ~(1U << (node - 1 - ancestor));
        const std::vector<float> out =
            alone.Pass(std::span(nodes).subspan(node * shape.qkv_cols(), shape.qkv_cols()),
                       num_past + std::ssize(path));
        expected.insert(expected.end(), out.begin(), out.end());
        path.push_back(node);
      }
      EXPECT_TRUE(Same(tree.Pass(nodes, num_past, masked), expected,
                       shape.dtype == DType::kBF16 || shape.dtype == DType::kFp8 ? 5e-3 : 1e-3));
    }
  }
}

KVRELAY_FOR_EACH_BACKEND(TreeAttentionTest);

}  // namespace
}  // namespace kvrelay
